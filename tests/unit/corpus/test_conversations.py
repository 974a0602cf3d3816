"""A logged conversation gives all its text, or the name of what is left out."""

import json

import pytest

from quantmill.corpus import documents

SYSTEM = {"role": "system", "content": "Be brief"}
ASKED, SAID = {"role": "user", "content": "Where?"}, {"role": "assistant", "content": "North"}
AGAIN = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": "South"}]
THEN = {"instruction": "And then?", "output": "South"}
CALL = {"type": "function", "function": {"name": "map", "arguments": {"of": "Oslo"}}, "id": "c1"}
CALLING = {"role": "assistant", "content": "", "reasoning_content": "Look", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": '{"lat": 60}', "tool_call_id": "c1"}


def read(row, field=None):
    found = documents.from_row(row, field, "line 1")
    return found.document["messages"], set(found.left_out)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [ASKED], "response": "North"}, [ASKED, SAID]),
        ({"messages": [ASKED], "Reply": SAID}, [ASKED, SAID]),
        ({"messages": [ASKED], "choices": [{"message": SAID}]}, [ASKED, SAID]),
        ({"request": {"messages": [ASKED]}, "response": {"choices": [{"message": SAID}]}}, [ASKED, SAID]),
        ({"messages": [ASKED, SAID], "prompt": "Where?", "response": "North"}, [ASKED, SAID]),
        ({"Question": "Where?", "Answer": "North", "System Prompt": "Be brief"}, [SYSTEM, ASKED, SAID]),
        ({"system": [{"type": "text", "text": "Be brief"}], "messages": [ASKED]}, [SYSTEM, ASKED]),
        (THEN | {"history": [["Where?", "North"]], "system": "Be brief"}, [SYSTEM, ASKED, SAID, *AGAIN]),
        (THEN | {"History": json.dumps([ASKED, SAID])}, [ASKED, SAID, *AGAIN]),
        (THEN | {"chat_history": [{"user": "Where?", "assistant": "North"}]}, [ASKED, SAID, *AGAIN]),
        ({"messages": [SYSTEM, *AGAIN], "history": ["Where?", "North"]}, [SYSTEM, ASKED, SAID, *AGAIN]),
        ({"prompt": [SYSTEM, ASKED], "completion": [SAID]}, [SYSTEM, ASKED, SAID]),
        ({"prompt": json.dumps([ASKED]), "completion": json.dumps([SAID])}, [ASKED, SAID]),
        ({"prompt": [SYSTEM, ASKED], "chosen": [SYSTEM, ASKED, SAID]}, [SYSTEM, ASKED, SAID]),
        ({"prompt": "Where?", "chosen": [ASKED, SAID]}, [ASKED, SAID]),
        ({"prompt": "Where?", "chosen": [SYSTEM, ASKED, SAID]}, [SYSTEM, ASKED, SAID]),
        ({"prompt": "Where?", "completions": ["North"], "labels": [True]}, [ASKED, SAID]),
        ({"prompt": [ASKED], "id": 1}, [ASKED]),
        ({"question": "Where?", "reasoning": "Hm", "answer": "North"}, [ASKED, SAID | {"reasoning_content": "Hm"}]),
        ([{"author": {"role": "user"}, "content": {"content_type": "text", "parts": ["Where?"]}}], [ASKED]),
        ([{"role": "user", "content": [{"type": "text", "text": {"value": "Where?"}, "image_url": None}]}], [ASKED]),
        ([{"type": "human", "content": "Where?"}, {"role": "ai", "content": None, "refusal": "North"}], [ASKED, SAID]),
        ([{"role": "tool", "content": {"lat": 60}, "tool_call_id": "c1"}], [RESULT]),
        (
            [{"role": "tool", "content": {"type": "fog", "text": "a", "km": 1}}],
            [{"role": "tool", "content": '{"type": "fog", "text": "a", "km": 1}'}],
        ),
    ],
)
def test_each_form_gives_the_whole_conversation(row, expected):
    assert read(row) == (expected, set())


@pytest.mark.parametrize("field", ["prompt", "completion"])
def test_either_half_that_field_names_brings_the_other(field):
    assert read({"prompt": [ASKED], "completion": [SAID]}, field) == ([ASKED, SAID], set())


def test_the_rejected_answer_is_read_alone_if_field_names_it():
    assert read({"chosen": [ASKED, AGAIN[1]], "rejected": [ASKED, SAID]}, "rejected") == ([ASKED, SAID], set())


@pytest.mark.parametrize(
    "logged",
    [
        [{"role": "assistant", "content": None, "reasoning": "Look", "tool_calls": [CALL]}, RESULT],
        [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look", "signature": "x"},
                    {"type": "tool_use", "id": "c1", "name": "map", "input": {"of": "Oslo"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": '{"lat": 60}'}]},
        ],
        [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look"}]},
            {"type": "function_call", "call_id": "c1", "name": "map", "arguments": {"of": "Oslo"}},
            {"type": "function_call_output", "call_id": "c1", "output": '{"lat": 60}'},
        ],
        [
            {
                "role": "model",
                "parts": [
                    {"text": "Look", "thought": True},
                    {"functionCall": {"id": "c1", "name": "map", "args": {"of": "Oslo"}}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"id": "c1", "name": "map", "response": {"lat": 60}}}]},
        ],
    ],
    ids=["OpenAI", "Anthropic", "Responses", "Gemini"],
)
def test_reasoning_calls_and_results_are_the_same_from_each_api(logged):
    assert read({"messages": [ASKED, *logged, SAID]}) == ([ASKED, CALLING, RESULT, SAID], set())


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt": [ASKED], "chosen": [SAID], "rejected": [SAID | {"content": "No idea"}]}, 'the field "rejected"'),
        ({"messages": [ASKED], "bot_said": "Go north", "at": "2026-01-01 10:00"}, 'the field "bot_said"'),
        ({"text": "Ships came", "title": "The harbour"}, 'the field "title"'),
        ({"messages": [ASKED | {"notes": "Asked twice"}]}, 'the key "notes" of a turn'),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], 'parts of the type "image_url"'),
        ({"question": "Where?", "answer": None}, "a request without a reply, or a reply without a request"),
    ],
)
def test_what_is_left_out_is_named(row, named):
    assert documents.from_row(row, None, "line 1").left_out == {named}
