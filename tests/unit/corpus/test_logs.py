"""An API's log gives each of its conversations once and whole, and the two splits of a file share no document."""

import json
import random
import tracemalloc
from collections import Counter

import pytest

from quantmill.config.corpora import CorpusSource
from quantmill.corpus import documents, local
from quantmill.errors import QuantmillError

SYSTEM = {"role": "system", "content": "Be brief"}
ASKED, SAID = {"role": "user", "content": "Where?"}, {"role": "assistant", "content": "North"}
SCHEMA = {"type": "object"}
TOOL = {"type": "function", "function": {"name": "map", "parameters": SCHEMA}}
CHAT = {"model": "m", "user": "user-1", "messages": [SYSTEM, ASKED], "tools": [TOOL]}
COMPLETION = {"id": "chatcmpl-1", "choices": [{"index": 0, "message": SAID, "finish_reason": "stop"}]}
INPUT = {"model": "m", "user": "user-1", "instructions": "Be brief", "input": "Where?", "text": {"format": {}}}
INPUT["tools"] = [{"type": "function", "name": "map", "parameters": SCHEMA}]
HIDDEN = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
OUTPUT = {"id": "resp_1", "output": [HIDDEN, SAID | {"content": [{"type": "output_text", "text": "North"}]}]}
PARAMS = {"system": "Be brief", "messages": [ASKED], "tools": [{"name": "map", "input_schema": SCHEMA}]}
MESSAGE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "North"}], "stop_reason": "x"}
CHUNKS = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in ("No", "rth", None)]
EVENTS = [{"type": "content_block_delta", "index": 0, "delta": {"text": piece}} for piece in ("No", "rth")]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, passage_chars=1000, left_out=None, **options):
    source = CorpusSource(path=str(path), **options)
    return list(local.whole(source, passage_chars, Counter() if left_out is None else left_out))


def turns(number, exchanges):
    return [
        {"role": role, "content": f"The {role} says {step} in chat {number}"}
        for step in range(exchanges)
        for role in ("user", "assistant")
    ]


def requests(said, window=100):
    """Return the rows that a server logs for a conversation. Its system prompt differs in each."""
    return [
        {
            "request": {"messages": [SYSTEM | {"content": f"It is 10:{end}"}, *said[max(0, end - window) : end]]},
            "response": {"choices": [{"message": said[end]}]},
        }
        for end in range(1, len(said), 2)
    ]


def chats(found):
    return {int(document["messages"][-1]["content"].split()[-1]) for document in found}


@pytest.mark.parametrize(
    "rows",
    [
        [{"request": CHAT, "response": COMPLETION}],
        [{"id": 7, "request_body": json.dumps(CHAT), "response_body": json.dumps(COMPLETION)}],
        [{"trace": {"request": {"url": "/v1", "body": CHAT}, "response": {"status": 200, "body": COMPLETION}}}],
        [{"inputs": CHAT, "outputs": COMPLETION}],
        [{"input": CHAT, "output": SAID}],
        [{"data": CHAT | {"response": "North"}}],
        [{"request": CHAT, "response": CHUNKS}],
        [{"request": CHAT, "response": "".join(f"data: {json.dumps(c)}\r\n\r\n" for c in CHUNKS) + "data: [DONE]"}],
        [{"request": CHAT, "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": "North"}]}}]}}],
        [{"custom_id": "a", "response": {"body": COMPLETION}, "error": None}, {"custom_id": "a", "body": CHAT}],
        [{"request_id": 1, "request": CHAT}, {"request_id": 1, "response": COMPLETION}],
        [{"request": CHAT, "response": {"error": {"message": "Too fast"}}}, {"request": CHAT, "response": COMPLETION}],
        [{"request": INPUT, "response": OUTPUT}],
        [{"request": INPUT | {"input": [ASKED]}, "response": [{"type": "response.completed", "response": OUTPUT}]}],
        [INPUT | OUTPUT],
        [{"custom_id": "a", "body": INPUT}, {"custom_id": "a", "response": {"body": OUTPUT}}],
        [{"request": PARAMS, "response": MESSAGE}],
        [PARAMS | MESSAGE],
        [{"request": PARAMS, "events": EVENTS}],
        [{"request": PARAMS | {"messages": [ASKED, SAID | {"content": "No"}]}, "response": EVENTS[1:]}],
        [{"custom_id": "a", "params": PARAMS}, {"custom_id": "a", "result": {"type": "succeeded", "message": MESSAGE}}],
    ],
)
def test_each_api_s_log_gives_the_same_conversation(here, rows):
    left_out = Counter()
    assert read(write(here / "a.jsonl", rows), left_out=left_out) == [
        {"messages": [SYSTEM, ASKED, SAID], "tools": [TOOL]}
    ]
    assert set(left_out) == ({"responses that are errors or empty"} if "Too fast" in str(rows) else set())


@pytest.mark.parametrize(
    "response",
    [
        [
            {"choices": [{"delta": {"reasoning": "Hm", "tool_calls": [{"index": 0, "function": {"name": "a"}}]}}]},
            {"choices": [{"delta": {"tool_calls": [{"index": 1, "function": {"name": "b", "arguments": "{"}}]}}]},
            {"choices": [{"delta": {"tool_calls": [{"index": 1, "function": {"arguments": '"x": 1}'}}]}}]},
        ],
        [
            {"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm"}},
            {"index": 1, "content_block": {"type": "tool_use", "name": "a"}},
            {"index": 2, "content_block": {"type": "tool_use", "name": "b"}},
            {"type": "content_block_delta", "index": 2, "delta": {"partial_json": '{"x": 1}'}},
        ],
        {
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                {"type": "function_call", "name": "a", "arguments": ""},
                {"type": "function_call", "name": "b", "arguments": '{"x": 1}'},
            ]
        },
    ],
    ids=["OpenAI", "Anthropic", "Responses"],
)
def test_a_reply_keeps_its_reasoning_and_all_its_calls(response):
    _, reply = documents.from_row({"messages": [ASKED], "response": response}, None, "line 1").document["messages"]
    calls = [(call["function"]["name"], call["function"]["arguments"] or "") for call in reply["tool_calls"]]
    assert reply["reasoning_content"] == "Hm" and calls == [("a", ""), ("b", '{"x": 1}')]


def test_trl_s_preferences_give_the_wanted_text(here):
    rows = [
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"prompt": [ASKED], "completion": [SAID], "label": True},
        {"prompt": "Where?", "completion": "No idea", "label": False},
    ]
    found = read(write(here / "a.jsonl", rows), left_out=(left_out := Counter()))
    assert found == [{"text": "The sky is blue."}, {"messages": [ASKED, SAID], "tools": None}]
    assert left_out == {'the field "rejected"': 1, "completions whose label is false": 1}


def test_field_names_a_path(here):
    path = write(here / "a.jsonl", [{"page": {"parts": [{"body": "Ships came"}]}, "call": {"sent": [ASKED]}}])
    assert read(path, field="page.parts[0].body") == read(path, field="page.parts.0.body") == [{"text": "Ships came"}]
    assert read(path, field="call.sent")[0]["messages"] == [ASKED]
    with pytest.raises(QuantmillError, match=r'no field "call.send"; did you mean sent'):
        read(path, field="call.send")


def test_requests_that_repeat_the_conversation_are_one_and_keep_each_reply_s_reasoning(here):
    rows = [row for number in range(3) for row in requests(turns(number, 4))]
    for row in rows:
        row["response"]["choices"] = [{"message": row["response"]["choices"][0]["message"] | {"reasoning": "Hm"}}]
    random.Random(0).shuffle(rows)
    found = sorted((document["messages"][1:] for document in read(write(here / "a.jsonl", rows))), key=str)
    thought = {"user": {}, "assistant": {"reasoning_content": "Hm"}}
    assert found == [[turn | thought[turn["role"]] for turn in turns(number, 4)] for number in range(3)]


def test_responses_that_name_the_one_before_are_one_conversation(here):
    said = turns(0, 3)
    rows = [
        {
            "request": {"input": said[2 * step]["content"], "previous_response_id": f"r{step - 1}" if step else None},
            "response": {"id": f"r{step}", "output": [said[2 * step + 1]]},
        }
        for step in (2, 0, 1)
    ]
    assert read(write(here / "a.jsonl", rows)) == [{"messages": said, "tools": None}]
    assert read(write(here / "a.jsonl", rows[:1]), left_out=(left_out := Counter()))[0]["messages"] == said[4:]
    assert left_out == {"earlier turns that the log lacks": 1}


def test_a_batch_s_results_alone_are_refused(here):
    with pytest.raises(QuantmillError, match="replies but no requests"):
        read(write(here / "a.jsonl", [{"custom_id": "a", "response": {"body": COMPLETION}}]))


@pytest.mark.parametrize("form", ["whole", "greeted", "edited", "truncated"])
def test_a_conversation_is_in_one_split_and_stays_there_as_the_log_grows(here, form):
    def log(count, exchanges):
        rows = []
        for number in range(count):
            said = [ASKED, SAID] * (form == "greeted") + turns(number, exchanges)
            rows += requests(said, 3 if form == "truncated" else 100)
            if form == "edited":
                rows += requests([*said[:2], ASKED, said[-1]])
        random.Random(count).shuffle(rows)
        return write(here / "a.jsonl", rows)

    train, test = (read(log(60, 4), split=split) for split in ("train", "test"))
    assert chats(train).isdisjoint(chats(test)) and chats(train + test) == set(range(60)) and 7 < len(chats(test)) < 23
    assert len({document.get("row", id(document)) for document in train + test}) == 60
    assert chats(read(log(80, 6), split="test")) & set(range(60)) == chats(test)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "folder"])
def test_texts_are_split_alike_for_windows_of_any_length(here, name):
    texts = ["".join(f"word{number}x{line} {'a ' * 40}\n" for line in range(25)) for number in range(40)]
    (here / "a.txt").write_text("\n".join(texts))
    write(here / "a.jsonl", texts)
    (here / "folder").mkdir()
    for number, text in enumerate(texts):
        (here / f"folder/{number}.txt").write_text(text)
    train, test = (
        {word for document in read(here / name, size, split=split) for word in document["text"].split()} - {"a"}
        for split, size in (("train", 300), ("test", 5000))
    )
    assert train.isdisjoint(test) and len(train) + len(test) == 1000 and len(train) > len(test) > 0
    assert {word.partition("x")[0] for word in train}.isdisjoint(word.partition("x")[0] for word in test)


def test_a_log_five_times_longer_takes_no_more_memory(here):
    peaks = []
    for count in (60, 300):
        path = write(here / "a.jsonl", [row for number in range(count) for row in requests(turns(number, 2))])
        tracemalloc.start()
        assert sum(1 for _ in local.whole(CorpusSource(path=str(path)), 1000, Counter())) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
