"""Tuned files whose work is shared among jobs, and stock files that share their calibration."""

from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader
from transformers import AutoTokenizer

from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import Statistics
from quantmill.corpus import windows
from quantmill.methods.gguf_layout import prepare_calibration
from support import tiny
from support.project import QuickProject

pytestmark = pytest.mark.slow

TUNED = "tuned-Q3_K_M"


@pytest.fixture(scope="module")
def alone(tmp_path_factory, pytestconfig, bpe):
    top = tmp_path_factory.mktemp("scatter")
    model = tiny.roughen(tiny.model(top / "tiny", bpe, "qwen3_moe", **tiny.EXPERTS, num_hidden_layers=3))
    (top / "text.txt").write_text(tiny.prose(1, 200))
    config = {
        "models": [{"source": str(model)}],
        "corpora": {"mine": {"sources": [{"path": str(top / "text.txt")}], "samples": 16, "length": 64}},
        "calibration": "mine",
        "variants": [{"method": "tuned", "match": "Q3_K_M"}],
        "evaluate": {"divergence": [], "speed": False, "chat": False},
    } | ({"engine": {"path": path}} if (path := pytestconfig.getoption("engine")) else {})
    (project := QuickProject(top / "alone", config)).run()
    return project


def statistics(project):
    return {path.name: path.read_bytes() for path in project.folder.glob("results/models/*/statistics/mine/*.*")}


def test_shares_give_the_same_file_and_leave_nothing_behind(alone, tmp_path):
    project = alone.copy(tmp_path / "shared")
    project.config["models"][0]["scatter"] = 2
    assert project.run() == set()

    ran = project.run("--forcerun", "calibrate", "tuned")
    assert {job for job in ran if "of2" in job or "head" in job} == {
        *(f"{step}/tiny/mine/{n}of2" for step in ("forwards", "backwards", "calibrate_blocks") for n in (1, 2)),
        *(f"round_blocks/tiny/{TUNED}/{n}of2" for n in (1, 2)),
        "backwards/tiny/mine/head2",
    }
    assert statistics(project) == statistics(alone) != {}
    assert project.rows[TUNED]["sha256"] == alone.rows[TUNED]["sha256"]
    assert not [path for path in project.folder.glob("results/models/tiny/shares/**/*") if path.is_file()]
    assert project.run() == set()


def test_every_format_shares_the_calibration_and_scatters_to_the_same_files(alone, tmp_path):
    project = alone.copy(tmp_path / "shared")
    project.config["variants"] += [{"method": "nvfp4"}, {"method": "tuned", "format": "mlx", "bpw": 4.5}]
    ran = {job.split("/")[0] for job in project.run("--until", "checkpoint", "mlx")}
    assert ran == {"sensitivity", "checkpoint", "mlx"}

    def folders():
        found = (path for path in project.folder.glob("results/models/**/model-*.safetensors"))
        return {path: path.read_bytes() for path in found}

    whole = folders()
    project.config["models"][0]["scatter"] = 2
    ran = project.run("--forcerun", "checkpoint", "mlx", "--until", "checkpoint", "mlx")
    assert sum(job.startswith("round_layers") for job in ran) == 4
    assert folders() == whole and len(whole) == 2
    assert not [path for path in project.folder.glob("results/models/tiny/shares/**/*") if path.is_file()]


def test_a_run_that_stopped_keeps_the_shares_that_it_finished(alone, tmp_path):
    project = alone.copy(tmp_path / "shared")
    project.config["models"][0]["scatter"] = 8  # The model has only three blocks.
    (project.folder / project.rows[TUNED]["path"]).unlink()
    assert len(project.run("--until", "round_blocks")) == 3
    (project.folder / f"results/models/tiny/shares/{TUNED}/2of3.tensors").write_bytes(b"cut short")
    assert {job for job in project.run() if "round_blocks" in job} == {f"round_blocks/tiny/{TUNED}/2of3"}
    assert project.rows[TUNED]["sha256"] == alone.rows[TUNED]["sha256"]


def test_a_shared_importance_matrix_is_that_of_llama_imatrix(alone, engine, tmp_path):
    project = alone.copy(tmp_path / "shared")
    project.config["variants"].append({"method": "stock", "type": "IQ3_XXS", "imatrix": "shared"})
    assert {job.split("/")[0] for job in project.run()} == {"shared_imatrix", "stock", "catalog"}
    assert project.rows["IQ3_XXS"]["status"] == "ok"

    project.config["variants"].append({"method": "stock", "type": "Q4_K_M"})
    project.run("--until", "imatrix")
    ours, theirs = (
        {tensor.name: np.array(tensor.data) for tensor in GGUFReader(project.folder / path).tensors}
        for path in ("results/models/tiny/imatrix/shared/mine.gguf", "results/models/tiny/imatrix/mine.gguf")
    )
    assert {name for name in theirs if "gate_inp" not in name and name.endswith(("in_sum2", "counts"))} == set(ours)

    # llama-imatrix cuts the text anew, so it is compared with a calibration on its own windows.
    top, source = project.folder / "results/models/tiny", Path(project.config["models"][0]["source"])
    text = "".join(window.text for window in windows.load(top / "corpora/mine.jsonl"))
    tokens = AutoTokenizer.from_pretrained(source)(2 * text).input_ids[: 16 * 64]
    recut = ModelAndText(source, np.reshape(tokens, (16, 64)).tolist())
    calibration = prepare_calibration(engine, recut, top / "tiny-reference.gguf", tmp_path / "recut")
    calibration.run()
    for folder, matrix, tolerance in ((top / "statistics/mine", ours, 1e-6), (tmp_path / "recut", theirs, 0.1)):
        for name in ours:
            tensor, _, part = name.rpartition(".")
            values = Statistics.load(folder).squares(tensor)[part == "counts"].numpy().ravel()
            assert np.linalg.norm(values - matrix[name].ravel()) < tolerance * np.linalg.norm(values), name
