"""A config means the same however it is saved, and is refused where that is in doubt."""

import json
import re

import pytest
import yaml

from quantmill.config import config_file, expansion, fields, syntax
from quantmill.errors import QuantmillError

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


def load(here, text, encoding="utf-8"):
    (here / "c.yaml").write_bytes(text.encode(encoding))
    config = config_file.load([here / "c.yaml"])
    return config.models, expansion.variants(config), config.catalog


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_means_the_same_however_it_is_saved_and_typed(here, encoding):
    typed = CONFIG.replace("Q4_K_M", "q4_k_m").replace("24GB", "24\xa0GB").replace("32768", "32k")
    typed = typed.replace("org/name@v1", "https://huggingface.co/org/name/tree/v1").replace("stock", "Stock")
    as_json = json.dumps(yaml.safe_load(CONFIG), indent="\t")
    for text in (typed, typed.replace(": ", ":\t").replace("\n", "\t\r\n\r\n"), as_json):
        assert load(here, text, encoding) == load(here, CONFIG)


@pytest.mark.parametrize("path", ["a\tb.txt", "a\xa0b.txt", "🙂.txt"])
@pytest.mark.parametrize("escaped", [False, True])
def test_a_quoted_value_stays_as_it_is(here, path, escaped):
    (here / "c.yaml").write_text(json.dumps({"path": path}, ensure_ascii=escaped), "utf-8")
    assert syntax.read(here / "c.yaml") == {"path": path}


@pytest.mark.parametrize("name", ["हिन्दी", "ภาษาไทยน้ำ", "می\u200cخواهم", "mine 🙂", "👩🏽\u200d🔬"])
def test_a_name_may_be_in_any_script(here, name):
    assert load(here, json.dumps({"models": [{"source": "a/b", "name": name}]}))[0][0].name == name


def test_a_config_in_another_encoding_is_refused_at_its_line(here):
    with pytest.raises(QuantmillError, match="yaml is not UTF-8 text in line 4; save it as UTF-8"):
        load(here, CONFIG.replace("Café", ""), "cp1252")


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
        ("a: &a " + "[" * 20 + "]" * 20 + "\nb: " + "[" * 20 + "*a" + "]" * 20, "line 2: it is nested deeper"),
        (LAUGHS, "limit of 50000 values"),
        ("models: &m [*m]", "stands for something that holds it"),
        (f"models: [a/b]\nvariants: [{{method: adaptive, bpw: {[8] * 400}, group_size: {MANY}}}]", "limit of 1000"),
        (f"models: {[f'a/b{n}' for n in range(4000)]}", "limit is 20000"),
        ("models: [a/b]\ncorpora: {c: {sources: [{builtin: code}], samples: 1000000}}", "lower `samples`"),
        ("models:\n\t- a/b", "line 2: a tab indents it"),
        ("models:\n\xa0\xa0- a/b", "line 2: it has a no-break space"),
        ("models:\n  - source:\xa0a/b", "line 2: it has a no-break space"),
        ('models: [{source: a/b, name: "a\\u202eb"}]', "cannot be a name"),
        ('models: [{source: a/b, name: "a\\ud83d"}]', "correct the YAML"),
        ("models: [a/b]\ncorpora: {c: {sources: [{path: a, encoding: rot13}]}}", '"rot13" is not an encoding'),
        ("models: [a/b]\ncorpora: {c: {sources: [{dataset: a, encoding: gbk}]}}", "does not apply to a dataset"),
        ("models: [{source: a/b, name: Zo\xeb}, {source: a/c, name: zoe\u0308}]", "name"),
        ("models: [a/b]\ncatalog: {contexts: [32,768]}", "32,768 could be one number or two, so write 32768"),
        ("models: [a/b]\nevaluate: {speed: {depths: [0, 10,000]}}", "line 2: 10,000 could be one number or two"),
        ("models: [{source: a/b, metadata: {general.version: 1.10}}]", "general.version is text in a GGUF"),
    ],
    ids=range(19),
)
def test_a_config_beyond_the_limits_or_in_doubt_is_refused(here, text, message):
    with pytest.raises(QuantmillError, match=re.escape(message)):
        load(here, text)


def test_a_list_of_numbers_needs_no_spaces(here):
    (here / "config.yaml").write_text("models: [a/b]\ncatalog: {contexts: [128,256, 32, 768]}")
    assert config_file.load([here / "config.yaml"]).catalog.contexts == [128, 256, 32, 768]
