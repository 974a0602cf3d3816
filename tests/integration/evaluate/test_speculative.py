"""Drafts are measured on the real llama-server, refused early if they cannot serve, and recommended if they gain."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch

from quantmill.catalog import drafts, fits
from quantmill.config import config_file, hardware
from quantmill.errors import QuantmillError
from quantmill.evaluate.speculative import server_speed
from quantmill.fit import memory
from quantmill.fit.setup import Setup
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest
from quantmill.release import config_subset
from quantmill.workflow import lifecycle
from support import predicting, shapes, tiny
from support.project import QuickProject, small_config

STATIC = [{"method": "stock", "type": "Q8_0", "calibration": False}]


@pytest.fixture(scope="module")
def project(llama, spm, tmp_path_factory):
    """A model drafts for itself, as a twin, and a shallower random model has nothing in common with it."""
    top = tmp_path_factory.mktemp("speculative")
    with tiny.edited_weights(llama := shutil.copytree(llama, top / "big")) as tensors:
        tensors["lm_head.weight"][: 3 + 256] = 0  # The server withholds an answer whose single bytes are not UTF-8.
    others = {"twin": llama, "stranger": tiny.model(top / "stranger", spm, num_hidden_layers=1)}
    models = [{"source": str(llama), "name": "big"}]
    models += [{"source": str(path), "name": name, "variants": []} for name, path in others.items()]
    config = small_config(llama, STATIC, divergence=False, models=models)
    config["evaluate"]["speculative"] = [{"draft": name, "generate": 12, "tokens": 2} for name in others]
    (found := QuickProject(top / "run", config)).run()
    return found


def test_a_twin_s_drafts_are_kept_and_a_stranger_s_are_not(project):
    rows = {(row["model"], row["name"]): row["speculative"] for row in project.catalog["variants"]}
    assert not rows["twin", "reference"] and len(rows["big", "reference"]) == len(rows["big", "Q8_0"]) == 8
    kept = {
        name: [run["acceptance"] for run in rows["big", "Q8_0"] if run["draft"] == name]
        for name in ("twin", "stranger")
    }
    assert min(kept["twin"]) > 0.5 > max(kept["stranger"])
    assert {run["text"] for run in rows["big", "Q8_0"]} == set(server_speed.KINDS_OF_TEXT)
    assert "### Speculative decoding" in (project.folder / "results/catalog/README.md").read_text()


def test_the_fastest_draft_that_fits_is_recommended(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    catalog = Catalog.load(project.folder / "results/catalog/catalog.json")
    offers, entry = fits.offers(Manifest.load(), catalog), catalog.variants[1]

    def best(device, **speedups):
        runs = [run.model_copy(update={"speedup": speedups[run.draft]}) for run in entry.speculative]
        return drafts.best_pair(entry.model_copy(update={"speculative": runs}), offers, Setup((device,), 512))

    (card,) = hardware.resolve("RTX 4090", hardware.table())
    pair = best(card, twin=1.5, stranger=1.2)
    assert (pair.draft, pair.speedup) == ("twin", pytest.approx(1.5))
    assert "-md results/models/twin/twin-reference.gguf" in pair.command
    assert best(card, twin=1.0, stranger=0.7) is None

    def held_bytes(model, name):
        return memory.place(offers[model].anatomy, offers[model].candidates[name].sizes, Setup((card,), 512))[
            0
        ].total_bytes[1]

    room_bytes = held_bytes("big", "Q8_0") + held_bytes("stranger", "reference")
    assert best(replace(card, reserve_bytes=card.memory_bytes - room_bytes), twin=1.5, stranger=1.2).draft == "stranger"


@pytest.mark.parametrize(
    ("entry", "words", "message"),
    [
        (
            {"draft": "small"},
            "abcdefXh",
            r"speculative\[0\]: big and small have different.*token 6 is 'g' in one and 'X'",
        ),
        ({"draft": "small"}, "abcdefg", "token 7 is 'h' in one and 'unused'"),
        ({"draft": "smal"}, "abcdefgh", "did you mean small"),
        ({"draft": "small", "variant": "Q8"}, "Xbcdefgh", 'small has no GGUF named "Q8"'),
        ({"draft": "self"}, "abcdefgh", "big has no prediction layers"),
    ],
    ids=str,
)
def test_a_draft_that_cannot_serve_is_refused_by_the_plan(here, entry, words, message):
    for name, own in (("big", "abcdefgh"), ("small", words)):
        shapes.described(here / name, 2, 1024)
        vocabulary = {word: index for index, word in enumerate(own)}
        (here / name / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    with pytest.raises(QuantmillError, match=message):
        lifecycle.make_plan([], {"models": ["./big", "./small"], "evaluate": {"speculative": [entry]}})


def test_vocabularies_of_other_sizes_are_refused_by_the_plan(here, llama):
    tiny.edit_json(shutil.copytree(llama, here / "small") / "config.json", vocab_size=1200)
    with pytest.raises(QuantmillError, match="they have 1024 and 1200 tokens"):
        lifecycle.make_plan([], {"models": [str(llama), "./small"], "evaluate": {"speculative": {"draft": "small"}}})


def test_reproducing_one_model_keeps_its_draft():
    config = config_file.parse(
        {"models": ["a/big", "a/other", "a/small"], "evaluate": {"speculative": {"draft": "small"}}}
    )
    part = config_file.parse(config_subset.narrow(config, config_subset.Subset(["big"], ["Q6_K"])))
    assert {model.catalog_name: len(model.variants) for model in part.models} == {"big": 1, "small": 5}
    assert not config_file.parse(config_subset.narrow(config, config_subset.Subset(["small"]))).evaluate.speculative


def test_a_model_drafts_with_its_own_tuned_prediction_layer(engine, bpe, tmp_path, pytestconfig):
    """The blocks add little, so the next token follows from the last. One layer passes that on, and one drops it."""
    if "draft-mtp" not in engine.usage("llama-server"):
        pytest.skip("this engine does not run prediction layers")
    for name, joining in (("keen", torch.eye(64, 128)), ("lost", torch.eye(64, 128).flip(1))):
        with tiny.edited_weights(predicting.qwen(tmp_path / name, bpe)) as tensors:
            tensors |= {key: 0.002 * own for key, own in tensors.items() if re.search(r"\.(o|out|down)_proj", key)}
            tensors |= {key: 0 * own for key, own in tensors.items() if re.search(r"(l|p)\.(pre_fc_)?norm", key)}
            tensors["mtp.fc.weight"] = (joining + 0.1 * tensors["mtp.fc.weight"]).bfloat16()
            tensors["lm_head.weight"][:2000] = tensors["lm_head.weight"][2500:] = 0  # The others are whole text.
    models = [str(tmp_path / "keen"), {"source": str(tmp_path / "lost"), "variants": []}]
    config = small_config("", [{"method": "tuned", "bpw": 7}], divergence=False, models=models)
    config["corpora"]["calibration"] |= {"sources": [{"path": str(tmp_path / "text.txt")}], "samples": 8}
    (tmp_path / "text.txt").write_text(tiny.prose(1, 100))
    config["evaluate"]["speculative"] = [{"draft": "self", "generate": 24, "tokens": 1}]
    (project := QuickProject(tmp_path / "run", config | {"engine": {"path": pytestconfig.getoption("engine")}})).run()
    rows = {(row["model"], row["name"]): row for row in project.catalog["variants"]}
    kept = {key: [run["acceptance"] for run in row["speculative"]] for key, row in rows.items()}
    assert min(kept["keen", "tuned-7bpw"]) > 0.5 > max(kept["lost", "reference"])
    chosen = json.loads((project.folder / rows["keen", "tuned-7bpw"]["tuning"]["allocation"]).read_text())["tensors"]
    assert [own["measured"] for name, own in chosen.items() if name.startswith("blk.2.")] == [True] * 8


def test_an_engine_that_cannot_run_prediction_layers_says_so(engine):
    if "draft-mtp" in engine.usage("llama-server"):
        assert server_speed.draft_flags(engine, None, None) == ["--spec-type", "draft-mtp"]
    else:
        with pytest.raises(QuantmillError, match="has no draft-mtp; use a newer"):
            server_speed.draft_flags(engine, None, None)
