import os
import subprocess
import sys

import pytest

from support.project import ROOT


@pytest.mark.slow
def test_a_wheel_works_in_any_directory(tmp_path, llama):
    site, folder = tmp_path / "site packages", tmp_path / "my project"
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT], check=True)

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
