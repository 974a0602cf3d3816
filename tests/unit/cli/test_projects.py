"""These tests cover the `--engine` flag, `quantmill init`, and edits to the text of a config."""

import pytest
import yaml

from quantmill.cli import config_text, projects
from quantmill.config import config_file
from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import layout

NEW = {"method": "tuned", "size": "1GB"}


@pytest.mark.parametrize(
    ("word", "url", "ref"),
    [
        ("https://example.invalid/me/llama.cpp@b9222", "https://example.invalid/me/llama.cpp", "b9222"),
        ("https://example.invalid/me/llama.cpp", "https://example.invalid/me/llama.cpp", "latest"),
        ("https://example.invalid/x@models/new", "https://example.invalid/x", "models/new"),
        ("git@example.invalid:me/llama.cpp", "git@example.invalid:me/llama.cpp", "latest"),
        ("git@example.invalid:llama.cpp@master", "git@example.invalid:llama.cpp", "master"),
        ("ssh://git@example.invalid/llama.cpp", "ssh://git@example.invalid/llama.cpp", "latest"),
        ("file:///srv/llama.cpp@b1", "file:///srv/llama.cpp", "b1"),
    ],
)
def test_a_repository_is_split_from_its_ref(word, url, ref):
    assert projects.engine_settings(word) == {"git": url, "ref": ref}


def test_a_folder_is_a_source_tree_until_it_holds_a_build(here):
    def touch(*names):
        for path in (here / "a@b" / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    touch("README")
    with pytest.raises(QuantmillError, match="found no llama-quantize"):
        projects.engine_settings("a@b")
    touch("CMakeLists.txt", layout.CONVERTER, *(f"include/{name}" for name in layout.HEADERS))
    assert projects.engine_settings("a@b") == {"source": str(here / "a@b")}
    assert projects.engine_settings("a@b@main") == {"git": str(here / "a@b"), "ref": "main"}
    touch(*(f"build/bin/{name}" for name in (*layout.TOOLS, "libllama.so")))
    assert projects.engine_settings("a@b") == {"path": str(here / "a@b")}


@pytest.mark.parametrize("word", ["", "packed", "no/such/folder", "no/such/folder@b1", "https://example.invalid/x@"])
def test_an_engine_that_names_nothing_is_refused(here, word):
    with pytest.raises(QuantmillError, match="is not a folder or a git repository; give `packaged`"):
        projects.engine_settings(word)


@pytest.mark.parametrize(
    ("word", "engine"), [(None, {"release": "auto"}), ("v1.0.0", {"release": "v1.0.0"}), ("packaged", {})]
)
def test_a_new_project_gets_the_newest_release_unless_told_otherwise(here, word, engine):
    projects.init(here, word)
    assert config_file.load([here / "config/config.yaml"]).engine.model_dump(exclude_defaults=True) == engine


@pytest.mark.parametrize(
    "variants",
    [
        "variants: [{method: int8}]  # mine\n",
        "variants: [\n  {method: int8},  # mine\n]\n",
        "variants: []  # mine\n",
        "variants:\n- method: stock\n  type:\n  - Q8_0  # mine\n\n# about the rest\n",
        "variants:  # mine\n    - {method: int8}\n    # - {method: fp8}\n",
    ],
)
@pytest.mark.parametrize("rest", ["", "gates: {max_kld: 0.1}"])
def test_an_added_variant_leaves_the_rest_of_a_config_as_it_was(variants, rest):
    before = f"# Přehled 😀\nmodels: [a/b]\n{variants}{rest}"
    after, old = config_text.with_items(before, "variants", [NEW], ["unused"]), yaml.safe_load(before)
    assert yaml.safe_load(after) == old | {"variants": [*old["variants"], NEW]}
    assert all("#" + line.partition("#")[2] in after for line in before.splitlines())


def test_a_config_without_variants_keeps_the_default_ones():
    assert yaml.safe_load(config_text.with_items("models: [a/b]", "variants", [NEW], [{"method": "int8"}]))[
        "variants"
    ] == [
        {"method": "int8"},
        NEW,
    ]


def test_a_key_is_replaced_in_place_and_a_layout_that_defeats_the_edit_is_refused():
    before = "engine:\n  git: x\n  ref: y\n# mine\nmodels: [a/b]\n"
    assert (
        config_text.with_value(before, "engine", {"path": "/a: b"})
        == "engine: {path: '/a: b'}\n# mine\nmodels: [a/b]\n"
    )
    with pytest.raises(QuantmillError, match=r"write `engine: \{\}` there"):
        config_text.with_value('{"models": ["a/b"]}', "engine", {})


@pytest.mark.parametrize(
    "evaluate",
    [
        "# mine",
        "evaluate:  # mine",
        "evaluate: {}  # mine",
        "evaluate: {chat: false}  # mine",
        "evaluate:\n    speed:\n      prompt: 8  # mine",
        "evaluate:\n  divergence:\n  - old\n  chat: false  # mine",
    ],
)
def test_a_key_is_set_inside_another(evaluate):
    before = f"models: [a/b]\n{evaluate}\ngates: {{max_kld: 0.1}}\n"
    after, old = config_text.with_value(before, "evaluate.divergence", ["new"]), yaml.safe_load(before)
    assert yaml.safe_load(after) == old | {"evaluate": (old.get("evaluate") or {}) | {"divergence": ["new"]}}
    assert "# mine" in after
