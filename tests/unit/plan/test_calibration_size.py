"""The built-in calibration set grows with a model's width, and all built-in text with the hardware."""

import json
from pathlib import Path

import pytest

from quantmill import paths
from quantmill.config import config_file
from quantmill.config.corpora import DEFAULT_EVALUATION, Corpus
from quantmill.errors import QuantmillError
from quantmill.plan import resolver
from quantmill.plan.graph import Plan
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


def test_a_gpu_gets_long_windows_and_a_larger_evaluation(config):
    cutting, jobs = planned(config | {"text_budget": "gpu"})
    assert [windows(job) * job.settings["length"] for job in cutting] == [2**19, 2**19, 2**20, 2**20, 2**20]
    assert {job.settings["length"] for job in cutting} == {2048}
    large, small = (
        next(job.settings for job in own.values() if job.step == "evaluation_text")
        for own in (jobs, planned(config | {"text_budget": "cpu"})[1])
    )
    assert set(large) == set(DEFAULT_EVALUATION)
    assert all(large[name]["corpus"]["samples"] > small[name]["corpus"]["samples"] >= 4 for name in large)


def test_the_default_evaluation_is_checked_for_overlap_only_with_its_own_split(config):
    def checked(split):
        own = {"corpora": {"own": {"sources": [{"builtin": "generated", "split": split}]}}, "calibration": "own"}
        return {job.key["corpus"] for job in planned(config | own)[1].values() if job.step == "overlap"}

    assert checked("train") == set() and checked("test") == set(DEFAULT_EVALUATION)


def test_replies_cannot_calibrate(config):
    with pytest.raises(QuantmillError, match=r"corpora.builtin-chat.score: .* is for evaluation"):
        planned(config | {"calibration": "builtin-chat"})


def test_training_text_has_the_calibration_s_sources_and_falls_back_on_generated_text(config):
    Path("own.txt").write_text("A line of text.")
    own = {"corpora": {"own": {"sources": [{"path": "own.txt"}], "length": 256}}, "calibration": "own"}
    parsed = config_file.parse(config | own)
    plan = Plan(parsed, resolver.resolve(parsed, paths.lock_for(Path("config.yaml")), planning=True))
    model = plan.model("w1024")
    link = model.training_corpus("own", 10**6)
    assert link == model.training_corpus("own", 10**6) != model.training_corpus("own", 10**5)
    settings = plan._jobs["corpus", "w1024", link.key["corpus"]].settings
    corpus = Corpus.model_validate(settings["corpus"])
    assert corpus.quotas() == [3907, 0] and corpus.sources[1].builtin == "generated" and settings["fill"]
