"""A real run reaches the display through Snakemake's logger plugin."""

import subprocess

import pytest
import yaml

from support.project import BIN, small_config


@pytest.mark.slow
def test_a_run_shows_each_job_once_and_not_the_listing(here, llama):
    config = small_config(llama)
    config["corpora"]["broken"] = config["corpora"]["calibration"]
    config["evaluate"]["divergence"].append("broken")
    (here / "results/logs/documents/broken.log/in the way").mkdir(parents=True)
    (here / "config.yaml").write_text(yaml.safe_dump(config))

    def run(*targets):
        command = [BIN / "quantmill", "run", *targets, "--configfile", "config.yaml"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stderr

    good, bad = "results/records/documents/text.json", "results/records/documents/broken.json"
    status, shown = run(good, bad)
    assert status == 1 and "2 jobs to run" in shown and "[1/2] documents text" in shown, shown
    assert shown.count("error: documents broken") == 1 and "and 1 failed." in shown, shown
    assert not any(word in shown for word in ("localrule", "jobid", "Exception", "Traceback", "Exiting")), shown
    assert "localrule documents:" in next(here.glob(".snakemake/log/*.log")).read_text()
    assert run(good) == (0, "Nothing to be done: everything is up to date.\n")
