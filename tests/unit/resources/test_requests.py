"""What jobs ask for at the sizes of real models, and how they share a workstation's GPUs."""

from collections import Counter
from types import SimpleNamespace

import pytest
from snakemake.iocontainers import Wildcards

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.records.accuracy import PROGRAM_MEMORY_BYTES
from quantmill.resources import forecast
from quantmill.resources.requests import Cluster, Workstation
from quantmill.resources.workloads import Workloads
from quantmill.system import devices, locks, slurm
from quantmill.workflow import lifecycle
from quantmill.workflow.rules import Rules
from support.shapes import described

PROFILE = {"slurm_partition": "cpu", "gpu_partition": "gpu", "gpu_memory_mb": "80000"}
NODES = [
    slurm.parse("cpu*|64+|512000|2-12:30:00|(null)"),
    slurm.parse("gpu|32|256000|infinite|gpu:h100:4(S:0-1),nic:2"),
]


@pytest.fixture
def planned(here):
    shapes = {"8b": (32, 4096), "70b": (80, 8192), "400b": (126, 16384)}
    models = [described(here / name, *shape) for name, shape in shapes.items()]
    manifest = lifecycle.make_plan([], {"models": models, "variants": [{"method": "tuned", "match": "Q4_K_M"}]})
    return Workloads(manifest), {(spec.step, spec.key.get("model")): spec for spec in manifest.jobs}


def test_sinfo_is_read():
    assert NODES == [("cpu", True, 64, 512000, 3630, {}), ("gpu", False, 32, 256000, None, {"h100": 4})]
    assert slurm.parse("debug|4|900|30:00|gpu:2")[-2:] == (30, {"": 2})


def test_requests_follow_the_model_grow_on_retry_and_stop_at_the_node(planned):
    workloads, jobs = planned

    def asked(step, model, attempt=1):
        return Cluster(workloads, PROFILE, NODES).request(jobs[step, model], attempt).resources

    assert [asked("reference_scores", model)["gpu"] for model in ("8b", "70b", "400b")] == [1, 3, 4]
    assert [asked("divergence", "70b", attempt)["gpu"] for attempt in (1, 2, 3)] == [1, 2, 3]
    assert (asked("calibrate", "400b")["gpu"], asked("convert", "400b")["gpu"]) == (1, 0)
    for name in ("mem_mb", "runtime"):
        assert asked("calibrate", "8b")[name] < asked("calibrate", "70b")[name]
        assert asked("calibrate", "8b", 2)[name] == 2 * asked("calibrate", "8b")[name]
    assert 16_000 < asked("reference_scores", "8b")["mem_mb"] < 32_000
    assert asked("reference_scores", "400b")["mem_mb"] == 256_000
    assert asked("convert", "400b", 9)["runtime"] == 3630


def test_no_job_takes_a_whole_node_unless_the_profile_asks_that_for_timing(planned):
    workloads, jobs = planned
    small = [slurm.parse("cpu|16|512000|infinite|(null)"), slurm.parse("gpu|24|256000|infinite|gpu:8")]
    requests = {job: Cluster(workloads, PROFILE, small).request(spec) for job, spec in jobs.items()}
    assert not any(request.resources["slurm_extra"] for request in requests.values())
    assert [requests[step, "400b"].threads for step in ("convert", "calibrate", "reference_scores")] == [1, 3, 12]
    quiet = Cluster(workloads, PROFILE | {"exclusive_timing": "True"}, small)
    assert [quiet.request(jobs[step, "8b"]).resources["slurm_extra"] for step in ("speed", "tuned")] == [
        "--exclusive",
        None,
    ]


def test_gpu_jobs_have_their_own_account_qos_and_time_limit(planned):
    workloads, jobs = planned
    given = {"slurm_account": "lab@cpu", "gpu_account": "lab@h100", "gpu_qos": "t3", "gpu_max_minutes": "20"}
    cluster = Cluster(workloads, PROFILE | given | {"max_minutes": "9000"}, NODES)
    for step, expected in (("calibrate", ["lab@h100", "t3", 20]), ("convert", ["lab@cpu", None, 3630])):
        asked = cluster.request(jobs[step, "400b"], 9).resources
        assert [asked[name] for name in ("slurm_account", "qos", "runtime")] == expected
    with pytest.raises(QuantmillError, match='"20h" for gpu_max_minutes; write a number'):
        Cluster(workloads, PROFILE | {"gpu_max_minutes": "20h"}, NODES)


@pytest.mark.parametrize(
    ("needed_mb", "kind", "is_local"), [(1, "xfs", True), (10**12, "xfs", False), (1, "tmpfs", False)]
)
def test_scratch_goes_to_a_node_s_disk_if_that_has_room(here, monkeypatch, needed_mb, kind, is_local):
    (node := here / "node").mkdir()
    mounts = [SimpleNamespace(mountpoint="/", fstype="tmpfs"), SimpleNamespace(mountpoint=str(node), fstype=kind)]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(node))
    monkeypatch.setenv(locks.NODE_VARIABLE, "1")
    slurm.note_scratch({"job": needed_mb})
    with slurm.node_disk("job"), files.local_scratch(here / "results/file") as scratch:
        assert scratch.is_relative_to(node if is_local else here / "results")
    assert not list(node.iterdir())


def test_a_gpu_type_with_a_hyphen_is_asked_of_slurm_directly(here):
    config = {"models": [described(here / "8b", 32, 4096)], "evaluate": {"gpu_types": ["a100-80gb"]}}
    manifest = lifecycle.make_plan([], config)
    nodes = [NODES[0], slurm.parse("gpu|32|256000|infinite|gpu:a100-80gb:4")]
    speed = next(spec for spec in manifest.jobs if spec.step == "speed")
    asked = Cluster(Workloads(manifest), PROFILE, nodes).request(speed).resources
    assert (asked["slurm_extra"], asked.get("gpu_model")) == ("--gpus-per-node=a100-80gb:1", None)


@pytest.mark.parametrize(
    ("given", "on_gpu", "on_cpu"),
    [
        ({"gpu_model": "a100"}, {"gpu": 2, "gpu_model": "a100"}, {}),
        ({"gres": "gpu:a100:1"}, {"gres": "gpu:a100:2"}, {}),
        ({"gres": "gpu:1"}, {"gres": "gpu:3"}, {}),
        ({"gres": "gpu", "gpu_model": "h100"}, {"gres": "gpu:h100:3"}, {}),
        ({"gres": "scratch:50"}, {"gpu": 3, "gres": "scratch:50"}, {"gres": "scratch:50"}),
    ],
)
def test_the_gpus_that_a_profile_names_reach_the_gpu_jobs_and_no_others(planned, given, on_gpu, on_cpu):
    workloads, jobs = planned
    cluster = Cluster(workloads, PROFILE | given, [*NODES, slurm.parse("gpu|32|256000|infinite|gpu:a100:2")])
    for step, expected in (("reference_scores", on_gpu), ("convert", on_cpu)):
        asked = cluster.request(jobs[step, "70b"]).resources
        assert {name: asked[name] for name in ("gpu", "gpu_model", "gres") if asked.get(name)} == expected


def test_a_profile_s_gpu_type_that_the_cluster_lacks_is_named(planned):
    with pytest.raises(QuantmillError, match='has no "h10"; did you mean h100'):
        Cluster(planned[0], PROFILE | {"gpu_model": "h10"}, NODES).most_gpus()


def test_a_group_of_jobs_never_asks_for_more_time_than_the_partition_allows(here):
    config = {"models": [described(here / "8b", 32, 4096)], "variants": [{"method": "stock", "type": "Q8_0"}]}
    manifest = lifecycle.make_plan([], config | {"evaluate": {"divergence": ["builtin-heldout", "builtin-long"]}})
    members = [spec for spec in manifest.jobs if spec.step in ("divergence", "chat") and spec.key["variant"] == "Q8_0"]

    def submitted(limit, attempt):
        """Return the minutes of each job that SLURM gets."""
        snakemake = SimpleNamespace(on_node=False, default_resources=PROFILE, set_group_size=lambda *_: None)
        snakemake.kind_of = str
        rules, minutes = Rules(manifest, snakemake), Counter()
        rules.machine = Cluster(Workloads(manifest), PROFILE, [slurm.parse(f"gpu|32|256000|{limit}:00|gpu:4")])
        for spec in members:
            wildcards = Wildcards(fromdict=spec.key)
            job = rules.group(wildcards) or spec.link.fingerprint
            minutes[job] += rules.resources["runtime"](wildcards, attempt, spec.step)
        return list(minutes.values())

    (together,) = submitted(9000, 1)
    assert submitted(9000, 2) == [2 * together]
    (retried,) = submitted(together + 5, 2)
    assert together <= retried <= together + 5
    apart = submitted(together - 1, 1)
    assert len(apart) == len(members) > 1 and sum(apart) == together


def test_a_variant_that_is_made_again_needs_room_beside_its_old_file(here):
    manifest = lifecycle.make_plan([], {"models": [described(here / "small", 2, 1024)]})
    stock = next(spec for spec in manifest.jobs if spec.step == "stock")
    (fresh,) = forecast.forecast(manifest, [stock], 1, exact=False).disks
    files.write_text(stock.link.artifact, "old" * 1000)
    (again,) = forecast.forecast(manifest, [stock], 1, exact=False).disks
    assert again.needed_bytes == fresh.needed_bytes


def test_generated_programs_get_memory_for_as_many_as_run_at_once(here):
    config = {"models": [described(here / "8b", 32, 4096)], "evaluate": {"tasks": "humaneval", "execute_code": True}}
    manifest = lifecycle.make_plan([], config)
    execute = next(spec for spec in manifest.jobs if spec.step == "execute")
    for cores, threads in ((2, 2), (64, 4)):
        request = Workstation(Workloads(manifest), cores, 0).request(execute)
        assert request.threads == threads and request.resources["mem_mb"] * 10**6 > threads * PROGRAM_MEMORY_BYTES


@pytest.mark.parametrize(
    ("line", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}),
        ("0::/", {"memory.max": "5000"}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_a_container_s_limit_is_the_machine_s_memory(here, line, limits):
    for name, text in (limits | {"cgroup": line}).items():
        files.write_text(here / name, text + "\n")
    assert devices.ram_bytes(here, here / "cgroup") == 5000 < devices.ram_bytes(here / "none", here / "cgroup")


def test_a_workstation_shares_its_cores_by_gpus(planned):
    workloads, jobs = planned

    def asked(step, model, gpus):
        request = Workstation(workloads, 32, gpus, 80 * 10**9).request(jobs[step, model])
        return request.threads, request.resources["gpu"]

    assert [asked("reference_scores", model, 4) for model in ("8b", "70b", "400b")] == [(8, 1), (24, 3), (32, 4)]
    assert (asked("speed", "8b", 4), asked("divergence", "8b", 0)) == ((32, 4), (32, 0))
