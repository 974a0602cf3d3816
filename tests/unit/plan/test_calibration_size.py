"""The built-in calibration set grows with a model's width."""

import json
from pathlib import Path

import pytest

from quantmill.workflow import lifecycle
from support.shapes import described


@pytest.fixture
def config(here):
    models = [described(here / f"w{width}", 2, width) for width in (1024, 2048, 3072, 5120, 16384)]
    return {"models": models, "variants": [{"method": "tuned", "bpw": 4}]}


def planned(config):
    """Return each model's job that cuts its calibration windows, and all jobs by their fingerprints."""
    Path("config.yaml").write_text(json.dumps(config))
    jobs = lifecycle.make_plan([Path("config.yaml")], planning=True).jobs
    cutting = [job for job in jobs if job.step == "corpus" and job.key["corpus"] == "builtin-calibration"]
    return cutting, {job.link.fingerprint: job for job in jobs}


def windows(job):
    return job.settings["corpus"].get("samples", 128)


def test_a_wider_model_gets_more_windows_and_documents_enough_for_them(config):
    cutting, jobs = planned(config)
    assert [windows(job) for job in cutting] == [128, 128, 256, 384, 512]
    assert [windows(jobs[job.parents["documents"].fingerprint]) for job in cutting] == [128, 128, 256, 384, 512]


def test_adding_a_wide_model_rebuilds_nothing_of_a_narrow_one(config):
    (alone,), _ = planned(config | {"models": config["models"][:1]})
    assert planned(config | {"models": config["models"][::-1]})[0][-1].link.fingerprint == alone.link.fingerprint


def test_a_redefined_set_keeps_its_size(config):
    own = {"builtin-calibration": {"sources": [{"builtin": "code"}], "samples": 40}}
    assert {windows(job) for job in planned(config | {"corpora": own})[0]} == {40}
