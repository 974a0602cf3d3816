"""A multimodal model gets projectors, which are checked on an image, counted, served and published."""

import hashlib
import json
import shlex
import shutil

import numpy as np
import pytest

from quantmill.calibration.store import Statistics
from quantmill.calibration.walk import HIDDEN, CalibrationWalk
from quantmill.corpus import windows
from quantmill.errors import QuantmillError
from quantmill.evaluate import parity
from quantmill.evaluate.vision import image_parity, pictures
from quantmill.fit import projector
from quantmill.model import folder, tokenizer
from quantmill.model.streamed import StreamedModel
from quantmill.runtimes.llamacpp.projector import open_viewer
from quantmill.workflow import lifecycle
from support import tiny
from support.project import QuickProject, small_config

pytest.importorskip("PIL")

STATIC = [{"method": "stock", "type": "Q4_0", "calibration": False}]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("vision") / "seeing")


@pytest.fixture(scope="module")
def project(seeing, tmp_path_factory, pytestconfig):
    config = small_config(seeing, STATIC, divergence=False, publish={"owner": "me"})
    config["evaluate"]["images"], config["engine"] = 2, {"path": pytestconfig.getoption("engine")}
    (found := QuickProject(tmp_path_factory.mktemp("run"), config)).run()
    return found


def test_every_gguf_lists_the_projectors(project):
    listed = project.rows["Q4_0"]["projectors"]
    assert [each["type"] for each in listed] == ["F16", "Q8_0"] and project.rows["reference"]["projectors"] == listed
    for each in listed:
        assert hashlib.sha256((project.folder / each["path"]).read_bytes()).hexdigest() == each["sha256"]
    check = project.rows["reference"]["image_check"]
    assert 0 < check["logit_error"] < image_parity.MOST_SHARE * check["image_effect"]
    assert not project.rows["reference"]["flags"]


def test_divergence_on_images_tells_the_file_s_loss_from_the_projector_s(project):
    klds = {(name, run["projector"]): run["kld"] for name, row in project.rows.items() for run in row["images"]}
    assert (
        klds["reference", "F16"] < 1e-6 and klds["reference", "F16"] < klds["reference", "Q8_0"] < klds["Q4_0", "F16"]
    )


def test_fit_counts_the_projector_and_the_command_passes_it(project, seeing):
    first, words = project.rows["Q4_0"]["projectors"][0], shlex.split(project.rows["Q4_0"]["fit"][0]["command"])
    assert words[words.index("--mmproj") + 1] == first["path"]
    encoder = projector.encoder(folder.read_json(seeing / "config.json"))
    asked = ["quantmill", "fit", str(seeing), "--gpu", "RTX 4090", "--quant", "Q4_0", "--json"]
    whole, blind = (json.loads(project.command(*asked, *flags))["variants"][0] for flags in ([], ["--text-only"]))
    assert whole["total_bytes"][1] - blind["total_bytes"][1] == 2 * encoder.parameters + first["working_bytes"]
    assert "--mmproj" in whole["command"] and "--mmproj" not in blind["command"]
    assert project.rows["Q4_0"]["fit"][0]["devices"][0]["working_bytes"][0] > first["bytes"]


def test_a_tuned_file_for_a_card_leaves_room_for_the_projector(project, tmp_path):
    copy, budgets = project.copy(tmp_path / "copy"), []
    copy.config["variants"] = [{"method": "tuned", "fit": {"gpu": "RTX 4090", "context": 512}, "name": "card"}]
    for projectors in (["F16"], []):
        copy.config["models"] = [{"source": project.config["models"][0], "projectors": projectors}]
        copy.run("--until", "budget")
        budgets.append(json.loads((copy.folder / "results/records/budget/seeing/card.json").read_text())["result"])
    first = project.rows["Q4_0"]["projectors"][0]
    assert budgets[1]["most_bytes"] - budgets[0]["most_bytes"] == first["bytes"] + first["working_bytes"]


@pytest.fixture(scope="module")
def calibrated(project, tmp_path_factory):
    copy = project.copy(tmp_path_factory.mktemp("calibrated") / "run")
    copy.config["models"] = [{"source": project.config["models"][0], "calibration_images": 4}]
    copy.config["corpora"]["calibration"] |= {"samples": 5, "length": 160}
    copy.config["variants"] = [{"method": "stock", "type": "Q4_0", "imatrix": "shared"}]
    del copy.config["publish"]
    copy.run()
    return copy


def test_a_walk_over_a_window_with_an_image_gives_the_engine_s_logits(calibrated, seeing, engine):
    top, picture = calibrated.folder / "results/models/seeing", pictures.draw(1000)
    first = next(w.tokens for w in windows.load(top / "corpora/images/calibration.jsonl") if -1 in w.tokens)
    words, model = tokenizer.load(tiny.pinned(seeing), "seeing"), StreamedModel(seeing, device="cpu")
    model.images, asked = np.load(top / "corpora/images/calibration.npy"), pictures.question(words)
    caption = pictures.caption_tokens(words, picture, asked.text)
    with open_viewer(engine, top / "seeing-reference.gguf", asked.text, add_special=asked.add_special) as viewer:
        viewer.use(top / "projectors/mmproj-seeing-F16.gguf")
        expected = np.concatenate(list(viewer.logits_after(picture.pixels, viewer.encode(picture.pixels), caption)))
        start = len(viewer.prompt_tokens(picture.pixels))
    assert len(first) == 160 and first[start : start + len(caption)] == caption
    walk = CalibrationWalk(model, [first], [range(1)], calibrated.folder)
    walk.embed()
    walk.forward(range(walk.depth))
    with walk.holding(walk.depth):
        found = walk.run(walk.depth, walk.read(HIDDEN, walk.depth, range(1)))[0, start : start + len(caption)]
    assert parity.logit_errors(expected, found.numpy()).mean() < 0.03


def test_the_blocks_are_calibrated_on_an_image_s_tokens_and_the_head_is_not(calibrated):
    top = calibrated.folder / "results/models/seeing"
    ids = np.array([window.tokens for window in windows.load(top / "corpora/images/calibration.jsonl")])
    assert (ids < 0).any(1).sum() == 4 and len(np.unique(ids[ids < 0])) == (ids < 0).sum() == 4 * 80
    found = Statistics.load(top / "statistics/calibration")
    counts = [int(found.squares(name)[1]) for name in ("blk.0.attn_v.weight", "output.weight")]
    assert counts == [ids.size, (ids >= 0).sum()] and calibrated.rows["Q4_0"]["calibration_images"] == 4


def test_images_that_cannot_be_calibrated_on_are_refused_by_the_plan(here, seeing, llama):
    for source, count, message in ((llama, 1, "gets no projector"), (seeing, 17, "has only 16 windows")):
        models = [{"source": str(source), "calibration_images": count}]
        with pytest.raises(QuantmillError, match=message):
            lifecycle.make_plan([], small_config(source, [{"method": "tuned", "bpw": 6}], models=models))


def test_the_release_has_the_projectors(project):
    repo = project.folder / "results/release/seeing-GGUF"
    assert sorted(path.name for path in repo.glob("mmproj*")) == ["mmproj-seeing-F16.gguf", "mmproj-seeing-Q8_0.gguf"]
    card = (repo / "README.md").read_text()
    assert "--mmproj mmproj-seeing-F16.gguf" in card and "pipeline_tag: image-text-to-text" in card
    assert "only its text model" not in card and "### Images" in card


def test_the_check_catches_a_projector_that_sees_something_else(project, seeing, engine, tmp_path):
    with tiny.edited_weights(other := shutil.copytree(seeing, tmp_path / "other")) as tensors:
        name = next(name for name in tensors if name.endswith("patch_embedding.weight"))
        tensors[name] = tensors[name].flip(1)  # This exchanges red and blue.
    row = project.rows["reference"]
    files = project.folder / row["path"], [project.folder / row["projectors"][0]["path"]]
    assert "where another image makes" in image_parity.check(engine, *files, tiny.pinned(other), "other").mismatch


def test_a_model_that_sees_gets_projectors_unasked(here, seeing, llama):
    def planned(model):
        manifest = lifecycle.make_plan([], small_config(seeing, STATIC, models=[model]))
        return [spec.key["projector"] for spec in manifest.jobs if spec.step == "projector"]

    assert planned(str(seeing)) == ["F16", "Q8_0"] and planned({"source": str(seeing), "projectors": []}) == []
    assert planned({"source": str(seeing), "projectors": "bf16"}) == ["BF16"]
    with pytest.raises(QuantmillError, match="has no vision encoder"):
        planned({"source": str(llama), "projectors": ["F16"]})


def test_a_caption_is_true_of_its_picture():
    for picture in map(pictures.draw, range(4)):
        centres = [tuple(cell[112, 112]) for cell in np.split(picture.pixels, 4, axis=1)]
        named = [word for word in picture.caption.split() if word in pictures.COLOURS]
        assert centres == [pictures.COLOURS[name] for name in named]
