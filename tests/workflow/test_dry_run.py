"""This tests what Snakemake is told about a job's resources."""

from support.project import ROOT, Project
from support.shapes import described


def test_a_dry_run_has_the_given_limits_and_a_build_for_each_kind_of_node(here):
    tree = here / "llama.cpp"
    (tree / "include").mkdir(parents=True)
    for name in ("CMakeLists.txt", "include/llama.h", "convert_hf_to_gguf.py"):
        (tree / name).touch()
    config = {"models": [described(here / "8b", 32, 4096)], "engine": {"source": str(tree)}}
    project = Project(here / "run", config)
    local = project.command("quantmill", "run", "--dry-run", "--cores", "3", "--resources", "mem_mb=9000")
    assert "threads: 3" in local and "mem_mb=9000" in local and "rule build" not in local
    typed = ["--default-resources", "slurm_partition=cpu", "gpu_partition=gpu", "gpu_model=a100"]
    remote = project.command("quantmill", "run", "--dry-run", "--profile", ROOT / "profiles/slurm", *typed)
    assert remote.count("rule build:") == 2
    asked = [line for line in remote.splitlines() if "resources:" in line and "slurm_partition=" in line]
    assert {"gpu_model=a100" in line for line in asked if "slurm_partition=gpu" in line} == {True}
