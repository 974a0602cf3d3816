"""A catalog's later life: pruning it, comparing others' files with it, publishing it and making it again."""

import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import yaml
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from quantmill.evaluate import comparison
from quantmill.records import hub_names
from quantmill.records.catalog import AgainstStock
from quantmill.release import sums
from support import items, standin_hub, tiny
from support.project import QuickProject
from support.publishing import TOKEN, reproduce

CARD = b"---\nlicense: apache-2.0\nlanguage:\n- no\nextra_gated_prompt: Be kind\ntags: [x]\n---\n# Tiny\n"
CATALOG = "results/release/quantmill-catalog"


@pytest.fixture(scope="module")
def hub():
    with standin_hub.serve(writer=TOKEN) as served:
        yield served


@pytest.fixture(scope="module")
def made(tmp_path_factory, hub, engine, llama):
    top = tmp_path_factory.mktemp("release")
    source = {path.name: path.read_bytes() for path in llama.iterdir() if path.suffix != ".gguf"}
    hub.push("lab/tiny", source | {"README.md": CARD, "LICENSE": b"Terms"})
    for seed, name in enumerate(("open", "secret"), 1):
        (top / f"{name}.txt").write_text(tiny.prose(seed, 200))
    config = {
        "models": ["lab/tiny"],
        "corpora": {
            name: {"sources": [{"path": str(top / f"{name}.txt")}], "samples": 8, "length": 64}
            for name in ("open", "secret")
        },
        "calibration": "open",
        "variants": [
            {"method": "stock", "type": ["Q8_0", "Q4_0"]},
            {"method": "tuned", "match": "Q4_0"},
        ],
        "evaluate": {"divergence": ["secret"], "speed": False, "chat": False},
        "engine": {"path": str(engine.layout.tools.parent)},
        "publish": {"owner": "me", "share": "open", "private": True, "shard_size": "1MB"},
    }
    project = QuickProject(top / "run", config, hub.environment(top) | {"HF_TOKEN": TOKEN})
    project.run()
    return project


@pytest.fixture
def project(made, tmp_path):
    shutil.copytree(made.folder, tmp_path / "run", symlinks=True)
    return QuickProject(tmp_path / "run", json.loads(json.dumps(made.config)), dict(made.env))


def verdicts(output):
    rows = [
        [cell.strip() for cell in line.split("|")[2:-1]] for line in output.splitlines() if line.startswith("| tiny ")
    ]
    return {name: rest for name, *rest in rows}


def test_the_folders_are_ready_to_publish(made, engine):
    top = made.folder / "results/release"
    assert {path.name for path in top.iterdir() if path.is_dir()} == {
        "tiny-GGUF",
        "tiny-tuned-GGUF",
        "quantmill-catalog",
    }
    stock = top / "tiny-GGUF"
    assert (stock / "tiny-Q4_0.gguf").resolve() == made.folder / made.rows["Q4_0"]["path"]
    assert {name: row["published"] for name, row in made.rows.items()} == {
        "reference": None,
        "Q8_0": {"repository": "me/tiny-GGUF", "path": None},
        "Q4_0": {"repository": "me/tiny-GGUF", "path": "tiny-Q4_0.gguf"},
        "tuned-Q4_0": {"repository": "me/tiny-tuned-GGUF", "path": "tiny-tuned-Q4_0.gguf"},
    }
    assert (stock / "tiny-imatrix.gguf").exists() and (stock / "LICENSE").read_text() == "Terms"
    (first,) = stock.glob("tiny-Q8_0-00001-of-*.gguf")
    engine.run("llama-bench", "-m", first, "-p", "4", "-n", "0", "-r", "1")
    for folder in (path for path in top.iterdir() if path.is_dir()):
        subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=folder, check=True)
        for path in (path for path in folder.rglob("*") if path.is_file()):
            for place in (made.folder.parent, engine.layout.tools.parent):
                assert str(place).encode() not in path.read_bytes(), path

    card = ModelCard.load(stock / "README.md")
    assert card.data.to_dict() == {
        "base_model": "lab/tiny",
        "base_model_relation": "quantized",
        "quantized_by": "me",
        "license": "apache-2.0",
        "language": ["no"],
        "extra_gated_prompt": "Be kind",
        "tags": ["quantmill", "gguf"],
    }
    assert f"{made.rows['Q4_0']['divergence']['secret']['kld']:.3g} ±" in card.text
    assert re.search(r"\| RTX 4090 24GB \| +\d+ \| Q8_0 ", card.text)
    for words in ("llama-server -hf me/tiny-GGUF:Q8_0", "ollama run hf.co/me/tiny-GGUF:Q4_0", "lms get", "gguf_file="):
        assert words in card.text
    page = (made.folder / CATALOG / "index.html").read_text()
    assert f'"repo":"me/tiny-GGUF","files":["{first.name}",' in page and '"tag":"Q8_0"' in page
    assert len(ElementTree.parse(stock / "quality.svg").findall("{*}circle")) == 2
    assert [path.name for path in sorted((made.folder / CATALOG).glob("corpora/*/*"))] == ["open.json", "open.jsonl"]


def test_a_safetensors_variant_is_a_repository_that_transformers_loads(project):
    project.config["variants"] = [{"method": "int8", "name": "int8"}]
    project.run()
    folder = project.folder / "results/release/tiny-int8"
    assert {path.is_symlink() for path in folder.glob("*.safetensors")} == {True}
    assert AutoModelForCausalLM.from_pretrained(folder).config.quantization_config
    subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=folder, check=True)
    card = ModelCard.load(folder / "README.md")
    assert card.data.tags == ["quantmill", "int8"] and 'from_pretrained("me/tiny-int8")' in card.text
    assert card.data.library_name == "transformers" and "vllm serve me/tiny-int8" in card.text


def test_only_a_tag_that_leads_to_one_file_is_advertised():
    files = {name: [f"m-{name}.gguf"] for name in ("Q2_K", "Q2_K_S", "F16", "BF16", "Q4_K_M", "Q4_K_M-code", "3.5bpw")}
    files["Q8_0"] = [f"m-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
    assert {name for name in files if hub_names.tag(name, files)} == {"Q2_K", "Q2_K_S", "BF16", "Q8_0"}
    for word in ("mtp", "dflash", "eagle3", "dspark"):
        assert hub_names.tag("Q8_0", {"Q8_0": [f"my-{word}-model-Q8_0.gguf"]}) is None


def test_publishing_asks_first_resumes_and_sends_only_changes(project, hub):
    def publish(*flags, status=0, token=TOKEN):
        project.env["HF_TOKEN"] = token
        output = project.command("quantmill", "publish", *flags, status=status)
        assert TOKEN not in output and "signature" not in output
        return output

    project.config["publish"]["owner"], hub.blobs, hub.uploads = "us", {}, []
    assert "incomplete" in publish("--yes", status=1)
    assert project.run() == {"catalog", "release", *(f"header/tiny/{name}" for name in ("Q8_0", "Q4_0", "tuned-Q4_0"))}
    assert "upload tiny-Q4_0.gguf" in publish() and "us/tiny-GGUF" not in hub.heads
    assert "refuses this token" in publish("--yes", token="hf_reader", status=1)
    hub.uploads_left = 1
    assert "run the same command" in publish("--yes", status=1)
    assert "README.md" not in hub.files("us/tiny-GGUF")
    hub.uploads_left = None
    assert "us/tiny-GGUF: 1 files unchanged" in publish("--yes")
    assert len(hub.uploads) == len(set(hub.uploads)) and hub.private["us/tiny-GGUF"]
    assert hub.gates["us/tiny-tuned-GGUF"] == "auto" and hub.gates["us/tiny-GGUF"] == "manual"
    for folder in (path for path in (project.folder / "results/release").iterdir() if path.is_dir()):
        ours = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        assert ours.items() <= hub.files(f"us/{folder.name}").items()
    heads = dict(hub.heads)
    assert "  upload" not in publish("--yes") and hub.heads == heads

    klds = [project.rows[name]["divergence"]["secret"]["kld"] for name in ("Q8_0", "Q4_0")]
    project.config["gates"] = {"max_kld": sum(klds) / 2}
    assert project.run() == {"catalog", "release"}
    publish("--yes")
    assert {"tiny-Q4_0.gguf", ".gitattributes"} & hub.files("us/tiny-GGUF").keys() == {".gitattributes"}


@pytest.mark.slow
def test_a_published_catalog_is_made_again_byte_for_byte(made, tmp_path, engine):
    made.command("quantmill", "publish", "--yes")
    again, tree = tmp_path / "again", engine.layout.tools.parent
    elsewhere = made.env | {"QUANTMILL_CACHE": str(tmp_path / "cache")}
    refusal = reproduce(again, elsewhere, "me/quantmill-catalog", status=1)
    assert '--input "inputs/secret.txt=PATH"' in refusal and "open.txt" not in refusal
    output = reproduce(again, made.env, "me/quantmill-catalog", "--cores", "2")
    assert verdicts(output) == {name: ["identical bytes", "", ""] for name in made.rows}
    for row in made.rows.values():
        assert (again / row["path"]).read_bytes() == (made.folder / row["path"]).read_bytes()

    (text := tmp_path / "mine.txt").write_text("the the the\n\n".join(map(str, range(3000))))
    inputs = ["--input", f"inputs/secret.txt={text}", "--input", f"inputs/{tree.name}={tree}"]
    found = verdicts(output := reproduce(again, elsewhere, "me/quantmill-catalog", "--verbose", *inputs, status=1))
    assert f"Provided cores: {len(os.sched_getaffinity(0))}" in output
    assert all(changed == "the corpus secret" for _, _, changed in found.values())
    assert any(result == "differs" and "KLD on secret is" in what for result, what, _ in found.values())
    assert "is not empty" in reproduce(tmp_path, made.env, "me/quantmill-catalog", status=1)
    assert "has no release.json" in reproduce(tmp_path / "other", made.env, "me/tiny-GGUF", status=1)


def test_the_site_and_the_cards_come_from_the_records_alone(made, tmp_path):
    shutil.copytree(made.folder / CATALOG, tmp_path / "copy")
    reproduce(tmp_path / "shown", {"HF_HUB_OFFLINE": "1"}, tmp_path / "copy", "--render")
    shown = tmp_path / "shown/results"
    for name in ("index.html", "catalog.json"):
        assert (shown / "catalog" / name).read_bytes() == (tmp_path / "copy" / name).read_bytes()
    card = "release/tiny-tuned-GGUF/README.md"
    assert (shown / card).read_text() == (made.folder / "results" / card).read_text()
    assert json.loads((shown / "catalog/catalog.json").read_text())["variants"] == made.catalog["variants"]
    (tmp_path / "copy/corpora/tiny/open.jsonl").write_text("")
    assert "is not the file that SHA256SUMS lists" in reproduce(tmp_path / "bad", {}, tmp_path / "copy", status=1)


def test_a_catalog_that_would_run_code_needs_trust(made, tmp_path):
    shutil.copytree(made.folder / CATALOG, copy := tmp_path / "copy")
    (copy / "config.yaml").write_text("models: [{source: lab/tiny, trust_remote_code: true}]")
    (copy / "SHA256SUMS").unlink()
    sums.write(copy)
    assert "runs the code of lab/tiny" in reproduce(tmp_path / "again", made.env, copy, status=1)


def test_pruning_frees_intermediates_and_costs_no_finished_variant(project):
    models = project.folder / "results/models/tiny"
    assert "statistics/open" in project.command("quantmill", "prune") and (models / "statistics/open").exists()
    assert "Freed" in project.command("quantmill", "prune", "--yes")
    assert not [*(models / "statistics").iterdir(), *(models / "scores").iterdir()]
    assert all((project.folder / row["path"]).exists() for row in project.rows.values())
    assert project.run() == set()
    (project.folder / project.rows["reference"]["path"]).unlink()
    project.config["variants"].append({"method": "tuned", "match": "Q5_0"})
    own = {f"{step}/tiny/tuned-Q5_0" for step in ("budget", "allocate", "tuned", "header")} | {
        "divergence/tiny/tuned-Q5_0/secret"
    }
    restored = {"convert/tiny", "calibrate/tiny/open", "reference_scores/tiny/secret"}
    assert project.run() == own | restored | {"catalog", "release"}
    assert project.run() == set()
    forced = project.run("--forcerun", "results/records/stock/tiny/Q8_0.json")
    assert forced == {"stock/tiny/Q8_0", "header/tiny/Q8_0", "divergence/tiny/Q8_0/secret", "catalog", "release"}


def test_files_of_others_are_measured_on_the_same_footing(project, hub, engine, spm, tmp_path):
    stock = project.folder / "results/release/tiny-GGUF"
    hub.push("them/tiny-GGUF", {f"big/{path.name}": path.read_bytes() for path in stock.glob("*-of-*")})
    (first,) = stock.glob("*-00001-of-*")
    shutil.copy(stock / "tiny-Q4_0.gguf", tmp_path / "theirs.gguf")
    other = tiny.convert(engine, tiny.model(tmp_path / "other", spm, num_hidden_layers=1))
    sources = [f"them/tiny-GGUF/big/{first.name}", str(tmp_path / "theirs.gguf")]
    project.config["variants"].append({"method": "existing", "source": sources})
    project.run()
    for theirs, ours in {"existing-tiny-Q8_0": "Q8_0", "existing-theirs": "Q4_0"}.items():
        assert project.rows[theirs]["divergence"] == project.rows[ours]["divergence"]
        assert (
            project.rows[theirs]["tensor_types"] == project.rows[ours]["tensor_types"] and project.rows[theirs]["fit"]
        )
    assert not list(project.folder.glob("results/release/*existing*"))
    project.config["variants"].append({"method": "existing", "source": str(other), "name": "wrong"})
    project.run(status=1)
    assert "is not a variant of tiny: it has 1 blocks" in project.rows["wrong"]["error"]


def test_moving_a_pin_shows_what_it_rebuilds(project, hub):
    assert "Nothing will be rebuilt" in project.command("quantmill", "lock", "--update")
    before = hub.heads["lab/tiny"]
    try:
        hub.push("lab/tiny", hub.files("lab/tiny") | {"notes.txt": b"new"})
        assert "Nothing will be rebuilt" in project.command("quantmill", "lock", "--update")
        config = json.loads(hub.files("lab/tiny")["config.json"]) | {"rms_norm_eps": 1e-4}
        hub.push("lab/tiny", hub.files("lab/tiny") | {"config.json": json.dumps(config).encode()})
        assert "rebuilding reference, Q8_0, Q4_0, tuned-Q4_0" in project.command("quantmill", "lock", "--update")
    finally:
        hub.heads["lab/tiny"] = before


def test_a_tuned_card_makes_its_case(made):
    card = ModelCard.load(made.folder / "results/release/tiny-tuned-GGUF/README.md").text
    found = AgainstStock.model_validate(made.rows["tuned-Q4_0"]["against_stock"])
    _, sentence, chart = card.strip().split("\n\n")[:3]
    assert found.kld_ratio < 1 and comparison.sentence("tuned-Q4_0", found) in sentence
    assert chart.endswith("(quality.svg)")
    for words in (
        "calibrated on 512 tokens of open (./inputs/open.txt)",
        "(https://huggingface.co/me/tiny-tuned-GGUF/resolve/main/tiny-tuned-Q4_0.gguf)",
        "<s>[system] {system prompt}</s>[user] {prompt}</s>[assistant] ",
        "llama-server -hf me/tiny-tuned-GGUF:Q4_0",
        "quantmill reproduce me/quantmill-catalog --model tiny --variant tuned-Q4_0",
    ):
        assert words in card
    assert "LoRA" not in card


def test_a_publisher_shapes_the_release_and_keeps_what_they_put_there(project, tmp_path):
    top = project.folder / "results/release"
    (top / "tiny-tuned-GGUF/notes.txt").write_text("Mine")
    (top / "quantmill-catalog/README.md").write_text("My own words.")
    (project.folder / "params").write_text('{"temperature": 0.6}')
    template = '{% extends "card.md.jinja" %}{% block title %}# {{ model }} by me\n\n{% endblock %}'
    (card := tmp_path / "card.md.j2").write_text(template)
    project.config["publish"] |= {"card": str(card), "files": ["params"], "repositories": {"gguf": "{model}-all"}}
    assert project.run() == {"catalog", "release"} and "README.md was edited, so it stays" in project.output
    assert sorted(path.name for path in top.glob("[!.]*")) == ["quantmill-catalog", "tiny-all", "tiny-tuned-GGUF"]
    assert [path.name for path in (top / "tiny-tuned-GGUF").iterdir()] == ["notes.txt"]
    assert (top / "quantmill-catalog/README.md").read_text() == "My own words."
    assert "tiny-all" in (project.folder / "results/generated/quantmill-catalog/README.md").read_text()
    text = ModelCard.load(top / "tiny-all/README.md").text
    assert "# tiny by me" in text and "| tiny-Q4_0 |" in text and "| tuned-Q4_0 |" in text
    assert "ollama run hf.co/me/tiny-all:tiny-tuned-Q4_0.gguf" in text
    assert project.run() == set()

    project.env |= {"HF_TOKEN": "", "HF_HUB_OFFLINE": "1"}
    listed = project.command("quantmill", "publish")
    assert "me/tiny-all:" in listed and "upload params" in listed and "upload tiny-tuned-Q4_0.gguf" in listed
    reproduce(tmp_path / "shown", {}, top / "quantmill-catalog", "--render")
    assert ModelCard.load(tmp_path / "shown/results/release/tiny-all/README.md").text == text

    card.write_text("{{ nothing }}")
    project.run(status=1)
    assert "publish.card: 'nothing' is undefined" in project.output and (top / "tiny-all/params").exists()


def test_a_shared_tasks_yaml_is_carried_and_its_data_is_named(project, tmp_path):
    (project.folder / "tasks").mkdir()
    items.write(project.folder / "tasks/quiz.jsonl", items.choices(4))
    definition = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "tasks/quiz.jsonl"}},
    }
    definition |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "query"}
    definition |= {"doc_to_choice": "choices", "doc_to_target": "gold", "metric_list": [{"metric": "acc"}]}
    (project.folder / "tasks/quiz.yaml").write_text(json.dumps(definition))
    project.config["evaluate"] |= {"divergence": [], "tasks": [{"name": "quiz", "include": "tasks/quiz.yaml"}]}
    project.config["variants"] = [{"method": "stock", "type": "Q8_0"}]
    project.config["publish"]["share"] = ["open", "quiz"]
    project.run()
    catalog, elsewhere = project.folder / CATALOG, project.env | {"QUANTMILL_CACHE": str(tmp_path / "cache")}
    assert "if you trust that, add --trust" in reproduce(tmp_path / "a", elsewhere, catalog, status=1)
    refusal = reproduce(tmp_path / "a", elsewhere, catalog, "--trust", status=1)
    assert '--input "tasks/quiz.jsonl=PATH"' in refusal and "quiz.yaml" not in refusal
    assert "rule task:" in reproduce(tmp_path / "a", project.env, catalog, "--dry-run")
    again = QuickProject(tmp_path / "a", yaml.safe_load((tmp_path / "a/config.yaml").read_text()), project.env)
    assert again.run("--until", "task_data") == {"task_data/quiz"}
    records = (folder / "results/records/task_data/quiz.json" for folder in (project.folder, again.folder))
    assert len({json.loads(path.read_text())["result"]["sha256"] for path in records}) == 1


def test_pruning_finds_what_has_left_the_config(project):
    models, (shards,) = project.folder / "results/models/tiny", (project.folder / "results/shards").iterdir()
    (mine := models / "stock/tiny-mine.gguf").write_text("Not quantmill's")
    project.config["variants"] = [{"method": "stock", "type": "Q4_0"}]
    listed = project.command("quantmill", "prune", "--yes")
    assert shards.name in listed and not shards.exists() and not list((models / "tuned").iterdir())
    assert sorted(path.name for path in (models / "stock").iterdir()) == ["tiny-Q4_0.gguf", mine.name]
    assert project.run() == {"catalog", "release"}
    project.config["models"] = [{"source": "lab/tiny", "name": "other"}]
    project.command("quantmill", "prune", "--yes")
    assert list(models.rglob("*.gguf")) == [mine]
