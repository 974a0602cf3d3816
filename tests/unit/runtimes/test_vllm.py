"""These tests cover what a run in vLLM needs before and after vLLM itself: its config, its GPUs and its figures."""

import json
import sys
import venv

import numpy as np
import pytest

from quantmill.cli import reproduce_command
from quantmill.config import config_file
from quantmill.config.corpora import DEFAULT_EVALUATION
from quantmill.errors import QuantmillError
from quantmill.evaluate.vllm import throughput
from quantmill.maths import divergence
from quantmill.records.lock import Lock
from quantmill.records.release import Release
from quantmill.release import config_subset
from quantmill.resources.requests import Cluster, Workstation
from quantmill.resources.workloads import Workloads
from quantmill.runtimes.vllm import environment, placement
from quantmill.runtimes.vllm.client import Output
from quantmill.system import slurm
from quantmill.workflow import lifecycle
from support.architectures import LLAMA_8B, QWEN_72B
from support.shapes import described


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": "latest"}, "not a release of vLLM"),
        ({"version": "0.32.0 --pre"}, "not a release of vLLM"),
        ({"version": "0.32.0", "path": "env"}, "remove one of the two"),
        ({"options": {"--max-model-len": 9}}, "max_model_len cannot be set here"),
        ({"options": {"tensor_parallel_size": "2"}}, "give a whole number"),
        ({"concurrency": 0}, "vllm.concurrency"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(QuantmillError, match=message):
        config_file.parse({"models": ["a/b"], "vllm": settings})


def planned(here, **keys):
    if not (here / "8b").exists():
        described(here / "8b", 32, 4096)
    variants = [{"method": ["fp8", "sinq"]}, {"method": "stock", "type": "Q8_0"}]
    (path := here / "config.yaml").write_text(json.dumps({"models": ["./8b"], "variants": variants, **keys}))
    return lifecycle.make_plan([path])


def test_the_key_adds_jobs_for_compressed_tensors_alone_and_remakes_nothing(here):
    before, after = ({spec.link.title for spec in planned(here, vllm=on).jobs if spec.key} for on in (False, True))
    assert before <= after
    added = {title for title in after - before if not title.startswith("vllm ")}
    scored = {f"vllm_divergence 8b fp8 {name}" for name in DEFAULT_EVALUATION}
    assert added == {"vllm_load 8b fp8", "serving 8b fp8", *scored}
    without, with_it = ([row.file for row in planned(here, vllm=on).rows] for on in (False, True))
    assert without == with_it


def test_the_lock_keeps_a_project_on_its_release(here, monkeypatch):
    def release(wanted):
        return next(spec for spec in planned(here, vllm=wanted).jobs if spec.step == "vllm").settings["packages"][
            "vllm"
        ]

    first = release(True)
    monkeypatch.setattr(environment, "RELEASE", "9.0.0")
    assert release(True) == first and release({"version": "1.2.3"}) == "1.2.3"
    assert lifecycle.make_plan([here / "config.yaml"]).lock.engines == {"vllm": "1.2.3"}
    (here / "config.lock.json").write_text(json.dumps({"engines": {"vllm": "1.0.0 --pre"}}))
    with pytest.raises(QuantmillError, match="not a release of vLLM"):
        release(True)


def test_an_environment_is_described_by_its_packages(here):
    venv.create(here / "my env", symlinks=True)
    with pytest.raises(QuantmillError, match="has no vLLM"):
        environment.named("my env")
    packages = here / f"my env/lib/python3.{sys.version_info.minor}/site-packages"
    for name, origin in {"vllm-other": "the unofficial build vllm-other", "vllm": "path"}.items():
        (record := packages / f"{name.replace('-', '_')}-0.5.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 0.5.0\n")
        (record / "top_level.txt").write_text("vllm\n")
        found = environment.info(environment.named("my env"), "cpu")
        assert (found.version, found.origin) == ("0.5.0", origin)


def test_a_stranger_needs_trust_for_options_that_can_run_code():
    def check(options):
        config = config_file.parse({"models": ["a/b"], "vllm": {"options": options}})
        reproduce_command._refuse_code(config, Lock(), Release.model_construct(inputs=[]), is_own=False)
        return config

    assert "vllm" not in config_subset.narrow(check({"enforce_eager": True}), config_subset.Subset(measured=False))
    with pytest.raises(QuantmillError, match="option worker_cls; if you trust"):
        check({"worker_cls": "theirs.Worker"})


def test_a_large_model_gets_a_power_of_two_of_gpus(here):
    shapes = {"8b": (32, 4096), "170b": (200, 8192), "400b": (126, 16384)}
    models = [described(here / name, *shape) for name, shape in shapes.items()]
    manifest = lifecycle.make_plan([], {"models": models, "variants": [{"method": "fp8"}], "vllm": True})
    loads, workloads = [spec for spec in manifest.jobs if spec.step == "vllm_load"], Workloads(manifest)
    nodes = [slurm.parse("gpu*|64|1000000|infinite|gpu:h100:8")]
    cluster = Cluster(workloads, {"slurm_partition": "gpu", "gpu_memory_mb": "80000"}, nodes)
    assert [cluster.request(spec).resources["gpu"] for spec in loads] == [1, 4, 8]
    assert cluster.request(loads[1], 2).resources["gpu"] == 8
    assert [Workstation(workloads, 8, 3, 80 * 10**9).request(spec).resources["gpu"] for spec in loads] == [1, 3, 3]


@pytest.mark.parametrize(
    ("config", "group", "gpus", "expected"),
    [
        (LLAMA_8B, 128, 0, (1, 1)),
        (LLAMA_8B, 128, 4, (4, 1)),
        (LLAMA_8B, None, 6, (2, 3)),
        (QWEN_72B, 128, 2, (1, 2)),
        (QWEN_72B, 64, 4, (2, 2)),
    ],
)
def test_gpus_that_cannot_share_a_layer_get_layers_of_their_own(config, group, gpus, expected):
    assert placement.divide(config, group, gpus) == expected


def test_the_truncated_divergence_is_a_lower_bound_that_rises_with_the_list():
    random = np.random.default_rng(0)
    logits = (3 * random.standard_normal((50, 20000))).astype(np.float32)
    log_p, log_q = (
        divergence.log_softmax(logits + spread * random.standard_normal(logits.shape)) for spread in (0, 0.3)
    )
    exact = (np.exp(log_p) * (log_p - log_q)).sum(1)
    sketch, order = divergence.sketch(divergence.distributions(logits), random.random(50)), np.argsort(-log_q)
    bounds = []
    for count in (1, 20, 512):
        ids = order[:, :count].astype(np.int32)
        found, covered = divergence.truncated_kld(sketch, ids, np.take_along_axis(log_q, ids, 1))
        assert (found <= exact + 1e-5).all() and (
            covered <= np.exp(np.take_along_axis(log_p, ids, 1)).sum(1) + 1e-5
        ).all()
        bounds.append(found.mean())
    assert bounds == sorted(bounds) and bounds[-1] > 0.7 * exact.mean()


def test_figures_come_from_the_times_of_the_outputs():
    def outputs(scale):
        events = [(0, 1, 1), (1, 1, 2), (0, 2, 3), (1, 2, 6)]
        return [Output(request, [7] * count, None, 4, 10 + scale * at, b"", b"") for request, count, at in events]

    found = throughput.figures([throughput.timed(outputs(scale), 12, 10) for scale in (1, 2)], 3)
    assert found["throughput_tps"] == (6 / 6 + 6 / 12) / 2 and found["decode_tps"] == (4 / 6 + 4 / 12) / 2
    assert found["prefill_tps"] == (6 + 3) / 2
    assert (found["first_token_seconds"], found["latency_seconds"], found["slowest_seconds"]) == (2, 6, 12)
