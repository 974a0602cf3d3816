"""Loops and tool calls are told from sound answers, and a scripted model gets the figures that it should."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest

from quantmill.config import config_file
from quantmill.config.accuracy import Gates
from quantmill.errors import QuantmillError
from quantmill.evaluate.assistant import answer_checks, measurement, prompts
from quantmill.maths import statistics

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Graz"}}\n</tool_call>'
WHOLE = [
    CALL,
    '<think>Not read_file(path="a").</think>' + CALL,
    '<|python_tag|>{"name": "get_weather", "parameters": {"city": "Graz"}}',
    '[TOOL_CALLS][{"name": "get_weather", "arguments": "{\\"city\\": \\"Graz\\"}"}]',
    '[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Graz"}',
    '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Graz"}',
    'function<｜tool▁sep｜>get_weather\n```json\n{"city": "Graz"}\n```',
    '<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{"city": "Graz"}',
    '<function=get_weather>{"city": "Graz"}</function>',
    "<function=get_weather>\n<parameter=city>\nGraz\n</parameter>\n</function>",
    '<invoke name="get_weather"><parameter name="city">Graz</parameter></invoke>',
    "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Graz</arg_value>\n</tool_call>",
    "<start_function_call>call:get_weather{city:<escape>Graz<escape>}<end_function_call>",
    '[get_weather(city="Graz (Austria)")]',
]
BROKEN = [
    "I would use get_weather for the city.",
    CALL.replace("}}", "}"),
    CALL.replace('"Graz"', "Graz"),
    CALL.replace("city", "town"),
    CALL.replace("get_weather", "get_wether"),
    '{"name": ["get_weather"], "arguments": 3}',
    "<function=get_weather>\n<parameter=city>\nGraz",
    '[get_weather(city="Graz]',
    "{" * 3000,
]


class Scripted:
    """This is a tokenizer of bytes, and a runtime that answers each prompt with what `script` gives for it."""

    has_template, walks = True, False

    def __init__(self, script, *, takes_tools=True):
        self.script, self.takes_tools, self.held = script, takes_tools, {}

    def render(self, turns, *, tools, **_options):
        return "get_weather " * bool(tools and self.takes_tools) + turns[0]["content"] + "\1"

    def feed(self, pieces):
        for sequence, tokens, outputs in pieces:
            self.held[sequence] = self.held.get(sequence, b"") + bytes(tokens)
            if outputs:
                question, _, written = self.held[sequence].partition(b"\1")
                answer = self.script(question.decode().removeprefix("get_weather ")).encode() + b"\0"
                yield np.eye(256, dtype=np.float32)[[answer[len(written)]]]

    def fork(self, source, target):
        self.held[target] = self.held.get(source, b"")

    def drop(self, sequence):
        self.held.pop(sequence, None)

    def reset(self):
        self.held.clear()

    def end_tokens(self):
        return {0}

    def encode(self, text, special):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode()

    def interview(self, context=1000):
        return measurement.interview(lambda _size: nullcontext(self), self, context, 100)


def sound(question):
    return CALL if question in prompts.TOOL_REQUESTS[:20] else "abcdefghijklmnop"


@pytest.mark.parametrize(("answer", "tool"), [(a, "get_weather") for a in WHOLE] + [(a, None) for a in BROKEN])
def test_only_a_whole_call_counts(answer, tool):
    assert answer_checks.called_tool(answer) == tool


def test_a_loop_repeats_three_times_and_for_long():
    start = list(range(100, 130))
    assert answer_checks.loops([*start, *[7] * 24]) and answer_checks.loops([*start, *[*range(20)] * 3, 0, 1])
    assert not any(map(answer_checks.loops, ([*start, *[7] * 23], [*start, *[*range(20)] * 2], start, [])))


@pytest.mark.parametrize("right", [0, 1, 13, 24])
def test_the_interval_is_wilson_s(right):
    expected = binomtest(right, 24).proportion_ci(method="wilson")
    assert statistics.share_interval([1] * right + [0] * (24 - right)) == pytest.approx(tuple(expected))


def test_each_fault_shows_in_its_figure_and_its_gate():
    faults = dict.fromkeys(prompts.CHAT[:4], "abcd" + "xy" * 60) | {prompts.CHAT[4]: "".join(map(str, range(99)))}
    faults |= {prompts.TOOL_REQUESTS[0]: CALL.replace("}}", "}"), prompts.TOOL_REQUESTS[1]: 'read_file(path="a")'}
    reference, own = Scripted(sound).interview(), Scripted(lambda q: faults.get(q) or sound(q)).interview()
    found = measurement.compare(own, reference)
    rates = found.agreement, found.loop_rate, found.stop_rate, found.tool_calls
    expected = [(58 + 4 * 4 / 32) / 64, 4 / 64, 59 / 64, 18 / 20]
    assert [rate.value for rate in rates] == pytest.approx(expected) and found.tool_calls.n == 20
    assert [fault.prompt for fault in found.faults] == list(prompts.CHAT[:3])

    gates = Gates(min_agreement=0.95, max_loop_rate=0.05, min_stop_rate=0.95, min_tool_calls=0.95)
    bad, good = (SimpleNamespace(assistant=measurement.compare(each, reference)) for each in (own, reference))
    assert [len(list(measurement.AssistantMeasurement().rejections(entry, gates))) for entry in (bad, good)] == [4, 0]


def test_what_cannot_be_measured_is_said():
    plain, silent = Scripted(sound, takes_tools=False).interview(), Scripted(lambda _: "No.").interview()
    for result, note in ((plain, "takes no tools"), (silent, "makes no tool call")):
        found = measurement.compare(result, result)
        assert found.tool_calls is None and found.stop_rate.value == 1 and note in found.note
    assert measurement.compare(plain, None).agreement is None
    with pytest.raises(QuantmillError, match=r"max_tokens: .* leaves \d+ tokens"):
        Scripted(sound).interview(context=150)
    with pytest.raises(QuantmillError, match=r"gates\.max_loop_rate: nothing measures this"):
        config_file.parse({"models": ["a/b"], "gates": {"max_loop_rate": 0.1}})
