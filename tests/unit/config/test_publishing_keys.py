"""A mistake in the keys about headers and releases is named before any job runs."""

import pytest

from quantmill.config import config_file
from quantmill.errors import QuantmillError
from quantmill.formats.gguf_header import Header
from quantmill.model import revisions
from quantmill.workflow import lifecycle
from support import tiny
from support.shapes import described


@pytest.mark.parametrize(
    ("model", "publish", "message"),
    [
        ({"metadata": {"general": {"name": "x"}}}, {}, '"general" is not a GGUF key; write it whole'),
        ({"metadata": {"tokenizer.chat_template": "x"}}, {}, "set by the model's `chat_template`"),
        ({"metadata": {"general.alignment": 64}}, {}, "which a header cannot change"),
        ({"metadata": {"general.tags": [1]}}, {}, r"general.tags cannot hold \[1\]"),
        ({}, {"delete_uploaded": True}, "add `upload: true`"),
        ({}, {"repositories": {"tunned": "x"}}, "did you mean tuned"),
        ({}, {"repositories": {"gguf": "me/{model}"}}, "leave the owner out"),
    ],
)
def test_a_bad_key_is_refused(model, publish, message):
    with pytest.raises(QuantmillError, match=message):
        config_file.parse({"models": [{"source": "org/model"} | model], "publish": {"owner": "me"} | publish})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jinja", "{{ messages }}\n{% if x %}", "is not Jinja in line 2"),
        ("a.jinja", "", "never reads `messages`"),
        ("tokenizer_config.json", '{"chat_template": "{{ messages }}"}', "is JSON; save the template's own text"),
    ],
)
def test_a_file_that_is_no_chat_template_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(QuantmillError, match=message):
        revisions.read_template(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_that_windows_saved_is_the_same_template(tmp_path, encoding):
    text = "{% generation %}\n" + tiny.TEMPLATE + "{% endgeneration %}"
    (tmp_path / "a.jinja").write_text(text, encoding=encoding, newline="\r\n")
    assert revisions.read_template(tmp_path / "a.jinja") == text


def test_a_key_keeps_its_type():
    header = Header(3, {}, []).with_values({"a.base": 1.5, "a.count": 1, "a.name": "x", "a.flag": True})
    assert header.with_values({"a.base": 2}).entries["a.base"] == b"\6\0\0\0\0\0\0\x40"
    for key, value in {"a.count": -1, "a.name": 1.0, "a.flag": 1, "a.base": "high"}.items():
        with pytest.raises(QuantmillError, match=f"{key} holds .* which {value!r} is not"):
            header.with_values({key: value})


def test_a_task_can_be_withheld():
    config = {"models": ["org/model"], "evaluate": {"tasks": ["arc_easy"]}}
    assert config_file.parse(config | {"publish": {"owner": "me", "withhold": "arc_easy"}}).publish.withhold == [
        "arc_easy"
    ]
    with pytest.raises(QuantmillError, match="not a corpus or a task; did you mean arc_easy"):
        config_file.parse(config | {"publish": {"owner": "me", "withhold": "arc_esy"}})


@pytest.mark.parametrize(("gates", "is_awaited"), [({"min_agreement": 0.5}, True), ({"max_loop_rate": 0.5}, False)])
def test_an_upload_waits_for_the_reference_only_if_a_gate_compares_with_it(here, gates, is_awaited):
    config = {"models": [described(here / "model", 2, 1024)], "evaluate": {"assistant": True}, "gates": gates}
    manifest = lifecycle.make_plan([], config | {"publish": {"owner": "me", "upload": True}})
    upload = next(spec for spec in manifest.jobs if spec.step == "upload")
    assert (manifest.rows[0].assistant[0] in upload.parents.values()) == is_awaited
