import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support import standin_hub
from support.project import ROOT
from support.standin_github import git_in


def install(what, site):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, what], check=True)


@pytest.mark.slow
def test_the_first_command_of_the_readme_runs_from_a_git_url_without_github(tmp_path, llama):
    """The Hub is a stand-in, which has a tiny model under the README's name."""
    shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "__pycache__", "example", "results"))
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git_in(tmp_path / "clone", *words)
    install(f"git+{(tmp_path / 'clone').as_uri()}", site := tmp_path / "site")

    program, *words = shlex.split(re.search("^quantmill make .*", (ROOT / "README.md").read_text(), re.MULTILINE)[0])
    with standin_hub.serve() as hub:
        hub.push(words[1], {path.name: path.read_bytes() for path in llama.iterdir() if path.suffix != ".gguf"})
        env = os.environ | hub.environment(tmp_path) | {"PYTHONPATH": str(site)}
        done = subprocess.run([site / "bin" / program, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("GitHub cannot be reached") == 1, done.stdout + done.stderr
    (folder,) = tmp_path.glob("*-quantized")
    assert json.loads((folder / "config/config.lock.json").read_text())["engines"] == {"llama.cpp@auto": "packaged"}
    rows = json.loads((folder / "results/catalog/catalog.json").read_text())["variants"]
    (tuned,) = (row for row in rows if row["method"] == "tuned")
    assert tuned["divergence"] and (folder / tuned["path"]).is_file()


@pytest.mark.slow
def test_a_wheel_works_in_any_directory(tmp_path, llama):
    site, folder = tmp_path / "site packages", tmp_path / "my project"
    install(ROOT, site)

    def quantmill(*words, cwd=folder):
        env = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run([site / "bin/quantmill", *words], cwd=cwd, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert "run `quantmill init`" in quantmill("run", cwd=tmp_path)[1]
    assert quantmill("init", folder.name, "--engine", "packaged", cwd=tmp_path)[0] == 0
    config = folder / "config/config.yaml"
    config.write_text(config.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(llama)))
    status, output = quantmill("init")
    assert status == 1 and "already exists" in output and str(llama) in config.read_text()

    status, output = quantmill("run", "--until", "weights", "--verbose")
    assert status == 0 and str(site / "quantmill/bundle/workflow/Snakefile") in output, output
    assert (folder / "results/records/weights/tiny llama.json").exists()
    assert (site / "snakemake_logger_plugin_quantmill").is_dir()
    status, output = quantmill("run", "--until", "weights")
    assert status == 0 and "everything is up to date" in output, output
    status, output = quantmill("run", "--dry-run", "--workflow-profile", "profiles/slurm")
    assert status == 0 and "slurm_partition=gpu" in output, output
