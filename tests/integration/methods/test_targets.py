"""A tuned file aims at the size of another row, at a measured KLD, or at a GPU with the host's RAM."""

import json
import shlex

import pytest

from quantmill.config import config_file, hardware
from quantmill.fit import anatomy, memory
from quantmill.fit.setup import Setup
from quantmill.methods.tuned.candidates import upper_bound
from quantmill.records.outline import Outline
from quantmill.release import config_subset
from support import tiny
from support.project import QuickProject, small_config

pytestmark = pytest.mark.slow
TARGET = 0.03


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama, pytestconfig):
    variants = [{"method": "stock", "type": "Q3_K_M", "calibration": False}, {"method": "tuned", "kld": TARGET}]
    config = small_config(llama, variants, engine={"path": pytestconfig.getoption("engine")})
    config["corpora"]["text"]["samples"] = 8
    (project := QuickProject(tmp_path_factory.mktemp("targets"), config)).run()
    return project


@pytest.fixture
def project(first, tmp_path):
    return first.copy(tmp_path / "run")


def codes(row):
    return {flag["code"] for flag in row["flags"]}


def test_a_file_is_no_larger_than_the_row_that_it_matches(first, project):
    theirs = {"method": "existing", "source": str(first.folder / first.rows["Q3_K_M"]["path"]), "name": "Theirs"}
    project.config["variants"] = [{"method": "tuned", "match": "theirs"}, theirs]
    project.config["publish"] = {"owner": "me"}  # The keys that this adds to the header count too.
    assert "tuned-theirs" in project.command("quantmill", "plan")
    project.run("--until", "catalog")
    ours, size_bytes = project.rows["tuned-theirs"], project.rows["Theirs"]["bytes"]
    assert 0.99 * size_bytes < ours["bytes"] == (project.folder / ours["path"]).stat().st_size <= size_bytes
    alone = config_subset.narrow(config_file.parse(project.config), config_subset.Subset(variants=["tuned-theirs"]))
    assert [entry["method"] for entry in alone["models"][0]["variants"]] == ["tuned", "existing"]


def test_a_kld_target_gives_the_smallest_file_tried_that_is_within_it(project):
    target, row = TARGET, project.rows["tuned-kld0.03"]
    tried = row["tuning"]["candidates"]
    within = [each for each in tried if upper_bound(each["kld"], each["kld_stderr"]) <= target]
    (chosen,) = [each for each in tried if each["chosen"]]
    assert len(list(project.folder.glob("results/records/tuned/*/*"))) == len(tried) == 3
    assert row["bytes"] == chosen["bytes"] == min(each["bytes"] for each in within)
    # No bytes are wasted if the file is near the target, or if one that is hardly smaller has missed it.
    is_near = upper_bound(chosen["kld"], chosen["kld_stderr"]) > 0.75 * target
    assert is_near or any(each["bytes"] > 0.95 * chosen["bytes"] for each in tried if each not in within)
    assert chosen["corpus"] == "calibration" and row["divergence"]["text"]["kld"] <= target and "chosen" in codes(row)


def test_a_kld_target_works_scattered_and_at_high_effort_and_may_be_out_of_reach(first, project):
    project.config["models"] = [{"source": project.config["models"][0], "scatter": 2}]
    project.config["variants"] = [
        {"method": "tuned", "kld": 1e-7},
        {"method": "tuned", "kld": 0.1, "effort": "high"},
    ]
    project.run()
    unreachable, trained = project.rows["tuned-kld1e-07"], project.rows["tuned-kld0.1-high"]
    assert {"kld-out-of-reach", "over-budget"} <= codes(unreachable) and set(unreachable["tensor_types"]) == {
        "Q8_0",
        "F32",
    }
    assert trained["bytes"] < first.rows["tuned-kld0.03"]["bytes"] and "chosen" in codes(trained)


def test_ram_takes_the_experts_that_a_card_alone_would_squeeze(spm, tmp_path, pytestconfig):
    source, fit = tiny.model(tmp_path / "tiny", spm, "mixtral", num_local_experts=4), {"gpu": "Card", "context": 256}
    config = small_config(source, divergence=False, engine={"path": pytestconfig.getoption("engine")})
    (project := QuickProject(tmp_path / "run", config)).run()
    record = json.loads((project.folder / "results/records/outline/tiny.json").read_text())
    model = anatomy.anatomy(Outline.model_validate(record["result"]))
    working_bytes = memory.working_bytes(model, Setup(hardware.resolve("4090", hardware.table()), 256), head=True)[1]
    memory_gib = (working_bytes + 2_000_000) / 2**30  # The cache and the highest types would take 2.7 MB.
    card = {"name": "Card", "memory_gib": memory_gib, "reserve_gib": 0, "bandwidth_gbs": 500, "tflops": 50}
    project.config["devices"] = [card]
    project.config["variants"] = [
        {"method": "tuned", "fit": [fit, fit | {"ram": "8GB"}, fit | {"ram": 8, "min_tps": 1e6}]}
    ]
    project.run(status=1)
    alone, with_ram = project.rows["tuned-Card-256"], project.rows["tuned-Card-8GB-256"]
    assert alone["bpw"] < 7 < 8.4 < with_ram["bpw"]
    placed = next(each for each in with_ram["fit"] if each["ram_gib"] == 8)
    words = shlex.split(placed["command"])
    assert placed["verdict"] in ("fits", "headroom") and words[words.index("--n-cpu-moe") + 1] == str(
        placed["cpu_experts"]
    )
    assert "even the smallest file would decode at" in project.rows["tuned-Card-8GB-256-1000000tps"]["error"]
