"""Configs, corpora and task files as editors and spreadsheets save them."""

import bz2
import json
import re
import subprocess
import sys
import tracemalloc

import pytest

from quantmill import files
from quantmill.config import expansion, fields, reading
from quantmill.config.accuracy import Task
from quantmill.config.models import Corpus, Source
from quantmill.corpus import local, sampling
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import index
from quantmill.evaluate.tasks import local as task_files
from quantmill.workflow import lifecycle
from support import tiny
from support.project import Project, small_config

PROMPTS = """
import json, sys
import datasets
from quantmill.config.accuracy import Task
from quantmill.evaluate.tasks import index, loading
tasks, loader = [Task(name="a", include=folder) for folder in sys.argv[1:]], datasets.load_dataset
print(json.dumps([loading.load(task, index.define(task), loader).requests("a")[0].args for task in tasks]))
"""
CONFIG = """# Café
models:
  - source: org/name@v1
    name: Zoë
variants:
  - method: stock
    type: Q4_K_M
  - {method: tuned, size: 24GB}
catalog:
  contexts: [32768]
"""
TEXTS = ["The café’s naïve owner said “hello”.", "Prices – in €, of course; see the menu."]
ENCODINGS = ["utf-8-sig", "utf-16", "cp1252"]


def load(here, text, encoding="utf-8"):
    (here / "c.yaml").write_bytes(text.encode(encoding))
    config = reading.load([here / "c.yaml"])
    return config.models, expansion.variants(config), config.catalog


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_config_means_the_same_however_it_is_saved_and_typed(here, encoding):
    typed = CONFIG.replace("Q4_K_M", "q4_k_m").replace("24GB", "24\xa0GB").replace("32768", "32k")
    typed = typed.replace("org/name@v1", "https://huggingface.co/org/name/tree/v1").replace("stock", "Stock")
    for text in (typed, typed.replace("  ", "\t").replace("\n", "\r\n\r\n")):
        assert load(here, text, encoding) == load(here, CONFIG)


def test_the_addresses_of_the_hub():
    addresses = {
        "https://huggingface.co/org/name/": "org/name",
        "hf.co/org/name?library=transformers": "org/name",
        "https://huggingface.co/org/name/blob/main/config.json": "org/name",
        "https://huggingface.co/datasets/org/text/tree/refs%2Fpr%2F3": "org/text@refs/pr/3",
        "https://huggingface.co/org/n/resolve/v2/Q4/a%20b.gguf?download=true": "org/n/Q4/a b.gguf@v2",
        "~/huggingface.co/org/name": "~/huggingface.co/org/name",
    }
    assert {address: fields.hub_id(address) for address in addresses} == addresses


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MANY = list(range(16, 1600, 16))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "limit of 1000000 characters"),
        ("models: " + "[" * 100_000, "limit of 32 levels"),
        (LAUGHS, "limit of 50000 values"),
        ("models: &m [*m]", "stands for something that holds it"),
        (f"models: [a/b]\nvariants: [{{method: adaptive, bpw: {[8] * 400}, group_size: {MANY}}}]", "limit of 1000"),
        (f"models: {[f'a/b{n}' for n in range(4000)]}", "limit is 20000"),
        ("models: [a/b]\ncorpora: {c: {sources: [{builtin: code}], samples: 1000000}}", "lower `samples`"),
        ("models:\n\t- a/b\nvariants:\n  - {method: int8}", "a tab indents it, and spaces line 4"),
        ("models: [{source: a/b, name: Zo\xeb}, {source: a/c, name: zoe\u0308}]", "name"),
    ],
    ids=range(9),
)
def test_a_config_beyond_the_limits_or_in_doubt_is_refused(here, text, message):
    with pytest.raises(QuantmillError, match=re.escape(message)):
        load(here, text)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_and_tables_mean_the_same_however_they_are_saved(here, encoding):
    rows = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
    saved = {
        "a.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "b.json": json.dumps({"data": rows, "version": 1}, ensure_ascii=False, indent="\t"),
        "c.csv": "Export of 2026;\n;\nid;text\n" + "".join(f'{row["id"]};"{row["text"]}"\n;\n' for row in rows),
        "d.tsv": "id\ttext\n" + "".join(f"{row['id']}\t{row['text']}\n\n" for row in rows),
    }
    for name, text in saved.items():
        (here / name).write_bytes(data := text.replace("\n", "\r\n").encode(encoding))
        (here / f"{name}.bz2").write_bytes(bz2.compress(data))
        assert [found["text"] for found in local.read(Source(path=f"{name}.bz2"), 1000)] == TEXTS
        assert [{key: row[key] for key in rows[0]} for row in task_files.read(name)] == rows


def test_another_encoding_is_not_taken_for_windows_1252(here):
    (here / "a.txt").write_bytes(("Съешь же ещё этих мягких французских булок. " * 9).encode("cp1251"))
    with pytest.raises(QuantmillError, match="save it as UTF-8"):
        list(local.read(Source(path="a.txt"), 1000))


def test_instructions_are_conversations_and_a_folder_s_pictures_are_left_out(here, capsys):
    (here / "a.jsonl").write_text(json.dumps({"instruction": "Add.", "input": "1, 2", "output": "3"}))
    (here / "logo.png").write_bytes(b"\x89PNG\0\0")
    (found,) = local.read(Source(path="."), 1000)
    assert [turn["content"] for turn in found["messages"]] == ["Add.\n\n1, 2", "3"]
    assert "1 binary files are left out" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["json", "csv", "txt"])
def test_a_corpus_ten_times_larger_takes_no_more_memory(here, suffix):
    peaks = []
    for count in (4000, 40_000):
        lines = tiny.prose(count, count).splitlines()
        forms = {"json": json.dumps(lines), "csv": "\n".join(["text", *lines]), "txt": " ".join(lines)}
        (here / f"a.{suffix}").write_text(forms[suffix])
        corpus = Corpus.model_validate({"sources": [{"path": f"a.{suffix}"}], "samples": 8, "length": 64})
        tracemalloc.start()
        assert list(sampling.draw(corpus, {}))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(("content", "cause"), [(b"", "holds no text"), (b"\x7fELF\0\0", "is binary")])
def test_a_file_without_text_is_refused_with_what_is_needed(here, llama, content, cause):
    (here / "t.txt").write_bytes(content)
    corpora = {"c": {"sources": [{"path": "t.txt"}], "samples": 4, "length": 100}}
    with pytest.raises(QuantmillError, match=f"{cause}.*400 tokens, and it has 0"):
        lifecycle.make_plan([], {"models": [str(llama)], "corpora": corpora, "calibration": "c"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"task: a\ntask: b\n", 'line 2: the key "task" is repeated'),
        (b"task: a\nb:\n\tc: 1\nd:\n  e: 1", "line 3: a tab"),
        (b"task: a\nb: |\n\tc\n\t\td", "line 3: a tab"),
        ("task: a".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_task_definition_in_doubt_is_refused(here, content, message):
    (here / "t.yaml").write_bytes(content)
    with pytest.raises(QuantmillError, match=message):
        index.define(Task(name="a", include=str(here / "t.yaml")))


def test_a_task_definition_gives_the_same_prompts_however_it_is_saved(here):
    (here / "items.jsonl").write_text('{"question": "One?", "answer": "1"}\n')
    template = """dataset_path: json
dataset_kwargs:
  data_files:
    test: items.jsonl
test_split:\ttest
output_type: loglikelihood
doc_to_text: "Un café, s'il vous plaît:\t{{question}}"
doc_to_target: !function helper.target
"""
    forms = {
        "utf-8": template,
        "utf-16": template.replace("\n", "\r\n"),
        "cp1252": template.replace("  ", "\t"),
    }
    for encoding, text in forms.items():
        (folder := here / encoding).mkdir()
        (folder / "template").write_bytes(text.encode(encoding))
        (folder / "t.yaml").write_bytes("task: a\ninclude: template\n".encode(encoding))
        (folder / "helper.py").write_text("def target(item):\n    return item['answer']\n")
        assert str(folder / "helper.py") in index.define(Task(name="a", include=str(folder))).all("code_files")
    done = subprocess.run([sys.executable, "-c", PROMPTS, *forms], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [["Un café, s'il vous plaît:\tOne?", "1"]] * len(forms)


def test_a_row_of_totals_is_no_item(here):
    (here / "a.csv").write_text("question,answer,points\nOne?,1,2\nTwo?,2,3\nTotal,,5\n")
    with pytest.raises(QuantmillError, match='line 4: "answer" is empty'):
        task_files.read("a.csv")


def test_paths_may_have_a_tilde_spaces_and_any_letters(tmp_path, llama_gguf):
    (home := tmp_path / "Zoë 日本").mkdir()
    (home / "mein Modell, é.gguf").symlink_to(llama_gguf)
    (home / "Texte ü.txt").write_text(tiny.prose(1, 400))
    config = small_config("~/mein Modell, é.gguf", [{"method": "stock", "type": "Q4_K_M", "name": "für Ölaf"}])
    config["corpora"]["calibration"]["sources"] = [{"path": "~/Texte ü.txt"}]
    config["corpora"]["long"] = {"sources": [{"builtin": "code"}], "samples": 2, "length": "2k"}
    config["evaluate"] |= {"divergence": ["text", "long"], "speed": {"prompt": 8, "generate": 2, "repetitions": 2}}
    project = Project(home / "mein Lauf", config, {"HOME": str(home), "QUANTMILL_CACHE": str(files.cache_dir())})
    project.run(status=1)
    row = project.rows["für Ölaf"]
    assert row["divergence"]["text"]["kld"] > 0 and row["speed"]
    assert "windows of 2048 tokens are more than the model's context of 1024" in row["error"]
