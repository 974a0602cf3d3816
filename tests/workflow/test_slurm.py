"""The workflow on a real SLURM, against the same config on one machine."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import cluster, standin_hub, tiny
from support.project import BIN, ROOT, Project, QuickProject, small_config, source_tree

pytestmark = pytest.mark.skipif(
    bool(cluster.MISSING), reason=f"needs SLURM, munge and bubblewrap: no {', '.join(cluster.MISSING)}"
)
QUICK = ["--slurm-init-seconds-before-status-checks", "1", "--seconds-between-status-checks", "1"]


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as top, cluster.start(Path(top)) as started:  # a socket's path must be short
        yield started


@pytest.fixture
def project(slurm, engine, llama, tmp_path):
    (tmp_path / "text.txt").write_text(tiny.prose(1, 100))
    config = {
        "models": ["lab/tiny"],
        "corpora": {"mine": {"sources": [{"path": str(tmp_path / "text.txt")}], "samples": 4, "length": 64}},
        "calibration": "mine",
        "variants": [{"method": "stock", "type": "Q4_0"}],
        "evaluate": {"divergence": ["mine"], "speed": False},
        "engine": {"source": str(source_tree(engine, tmp_path / "source"))},
    }
    with standin_hub.serve() as hub:
        hub.push("lab/tiny", {path.name: path.read_bytes() for path in llama.iterdir() if path.suffix != ".gguf"})
        cache = {"QUANTMILL_CACHE": str(tmp_path / "cache")}
        yield Project(tmp_path / "cluster", config, slurm.env | hub.environment(tmp_path) | cache)


@pytest.mark.slow
def test_jobs_go_to_their_nodes_are_retried_and_give_the_local_catalog(slurm, project, tmp_path):
    project.command("quantmill", "lock")
    command = [BIN / "quantmill", "run", "--profile", ROOT / "profiles/slurm", *QUICK, "--configfile", "my config.yaml"]
    log = tmp_path / "run.log"
    with log.open("w") as output:
        run = subprocess.Popen(command, cwd=project.folder, env=os.environ | project.env, stdout=output, stderr=output)
    try:
        started = project.folder / "results/failures/convert/tiny.json"
        cluster.wait_for(lambda: started.exists() or run.poll() is not None, log, 600)
        assert run.returncode is None, log.read_text()
        slurm.run("scancel", next(job["JobId"] for job in slurm.jobs() if "convert" in job["Comment"]))
        assert run.wait(1800) == 0, log.read_text()
    finally:
        run.kill()

    def of(step):
        return [job for job in slurm.jobs() if job["Comment"].startswith(f"rule_{step}_")]

    cancelled, retried = of("convert")
    assert (cancelled["JobState"], retried["JobState"]) == ("CANCELLED", "COMPLETED")
    assert int(retried["MinMemoryNode"][:-1]) == min(2 * int(cancelled["MinMemoryNode"][:-1]), cluster.MEMORY_MB)
    assert retried["TimeLimit"] > cancelled["TimeLimit"]
    for step, node in {
        "convert": "c1",
        "corpus": "c1",
        "stock": "c1",
        "imatrix": "g1",
        "reference_scores": "g1",
    }.items():
        assert of(step)[-1]["NodeList"] == node, step
    assert not any(of(step) for step in ("engine", "weights", "documents", "outline", "catalog"))
    # Q4_0's divergence and chat check are one job, which takes one GPU for both.
    (group,) = [job for job in slurm.jobs() if "Q4_0" in job["Comment"] and job not in of("stock")]
    assert (group["NodeList"], group["TresPerJob"], group["NumCPUs"]) == ("g1", "gres:gpu:1", "2")

    assert sorted(job["NodeList"] for job in of("build")) == ["c1", "g1"]

    local = QuickProject(tmp_path / "local", project.config, project.env)
    local.run()
    assert project.catalog == local.catalog
    assert project.rows["Q4_0"]["status"] == "ok"

    project.config["variants"] = []
    project.config["evaluate"] |= {
        "speed": {"prompt": 8, "generate": 2, "repetitions": 2},
        "gpu_types": ["old", "new-80gb"],
    }
    alone = ["--default-resources", "slurm_partition=cpu", "gpu_partition=gpu", "exclusive_timing=1"]
    project.command("quantmill", "run", "--workflow-profile", ROOT / "profiles/slurm", *QUICK, *alone)
    assert sorted((job.get("TresPerJob") or job["TresPerNode"], job["OverSubscribe"]) for job in of("speed")) == [
        ("gres:gpu:new-80gb:1", "NO"),
        ("gres:gpu:old:1", "NO"),
    ]
    assert len(project.rows["reference"]["speed"]) == 2


@pytest.mark.slow
def test_two_nodes_share_a_tuned_file_and_a_killed_share_is_redone(slurm, pytestconfig, llama, tmp_path):
    (tmp_path / "text.txt").write_text(tiny.prose(1, 100))
    config = {
        "models": [{"source": str(llama), "name": "tiny"}],
        "corpora": {"mine": {"sources": [{"path": str(tmp_path / "text.txt")}], "samples": 8, "length": 64}},
        "calibration": "mine",
        "variants": [{"method": "tuned", "match": "Q4_K_M"}],
        "evaluate": {"divergence": [], "speed": False, "chat": False},
    } | ({"engine": {"path": path}} if (path := pytestconfig.getoption("engine")) else {})
    alone = QuickProject(tmp_path / "alone", config)
    alone.run("--until", "corpus", "budget")
    shared = alone.copy(tmp_path / "shared")
    alone.run()
    shared.config["models"][0]["scatter"] = 2
    shared.command("quantmill", "lock")

    def of(step):
        return [job for job in slurm.jobs() if job["Comment"].startswith(f"rule_{step}_")]

    command = [BIN / "quantmill", "run", "--profile", ROOT / "profiles/slurm", *QUICK, "--configfile", "my config.yaml"]
    command += ["--default-resources", "slurm_partition=cpu", "gpu_partition=pair"]
    log = tmp_path / "run.log"
    with log.open("w") as output:
        run = subprocess.Popen(command, cwd=shared.folder, env=os.environ | slurm.env, stdout=output, stderr=output)
    try:
        started = shared.folder / "results/failures/calibrate_blocks/tiny/mine/2of2.json"
        cluster.wait_for(lambda: started.exists() or run.poll() is not None, log, 900)
        assert run.returncode is None, log.read_text()
        slurm.run("scancel", next(job["JobId"] for job in of("calibrate_blocks") if "2of2" in job["Comment"]))
        assert run.wait(1800) == 0, log.read_text()
    finally:
        run.kill()

    assert sorted(job["JobState"] for job in of("calibrate_blocks")) == ["CANCELLED", "COMPLETED", "COMPLETED"]
    assert {job["NodeList"] for job in of("round_blocks")} == {"g1", "g2"}
    assert shared.rows["tuned-Q4_K_M"]["sha256"] == alone.rows["tuned-Q4_K_M"]["sha256"]
    assert shared.run() == set()


@pytest.mark.slow
def test_a_module_runs_on_what_was_fetched_and_within_a_cluster_s_rules(slurm, pytestconfig, llama, tmp_path):
    config = small_config("lab/tiny", [{"method": "stock", "type": "Q8_0"}])
    config["evaluate"] |= {"chat": True, "speed": {"prompt": 8, "generate": 2, "repetitions": 2}}
    config["engine"] = {"path": pytestconfig.getoption("engine")}
    with standin_hub.serve() as hub:
        hub.push("lab/tiny", {path.name: path.read_bytes() for path in llama.iterdir() if path.suffix != ".gguf"})
        project = Project(tmp_path / "run", config, slurm.env | hub.environment(tmp_path))
        project.command("quantmill", "fetch")
        assert hub.fetched(".safetensors")
        assert {path.name for path in project.folder.glob("results/records/*/")} == {"engine", "weights", "documents"}
        assert not (project.folder / "results/catalog").exists()
        hub.requests.clear()

        QuickProject(project.folder, config, project.env).run("--until", "stock", "reference_scores", "parity")
        (project.folder / "Snakefile").write_text(
            "from quantmill import SNAKEFILE\nmodule quantmill:\n    snakefile: SNAKEFILE\n"
            "use rule * from quantmill as q_*\n"
        )
        before = len(slurm.jobs())
        given = ["slurm_partition=cpu", "gpu_partition=short", "slurm_account=lab", "gpu_account=lab-gpu"]
        given.append(f"tmpdir={tmp_path / 'node'}")
        # At the second attempt, a file's two measurements ask for more time together than the partition allows.
        flags = ["--profile", ROOT / "profiles/slurm", *QUICK, "--attempt", "2", "--default-resources", *given]
        project.command("snakemake", *flags)
        assert not hub.requests

    jobs = slurm.jobs()[before:]
    assert {(job["Account"], job["JobState"], job["OverSubscribe"], job["NumCPUs"]) for job in jobs} == {
        ("lab-gpu", "COMPLETED", "OK", "2")
    }
    (group,) = [job for job in jobs if "Q8_0" in job["Comment"] and "q_speed" not in job["Comment"]]
    assert "00:23:00" <= group["TimeLimit"] <= f"00:{cluster.SHORT_MINUTES}:00"
    log = project.folder / "results/logs/divergence/tiny/Q8_0/text.log"
    assert f"Scratch files go to {tmp_path / 'node'}" in log.read_text()
    assert project.rows["Q8_0"]["status"] == "ok" and project.rows["Q8_0"]["speed"]


@pytest.mark.slow
def test_what_the_cluster_lacks_is_named(project):
    profile = ["--workflow-profile", ROOT / "profiles/slurm"]
    project.config["evaluate"] = {"gpu_types": ["new80gb"]}
    assert 'has no "new80gb"; did you mean new-80gb?' in project.command("quantmill", "run", *profile, status=1)
    assert "only SLURM can choose a GPU" in project.command("quantmill", "run", status=1)
    project.config["evaluate"] = {}
    wrong = ["--default-resources", "slurm_partition=cpu", "gpu_partition=gpus"]
    assert 'partition "gpus" is not on this cluster' in project.command("quantmill", "run", *profile, *wrong, status=1)
