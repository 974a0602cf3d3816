"""The built-in prompts are wide, their splits are independent, and the model gets them in its own format."""

import itertools
import random

import numpy as np
import pytest
import transformers

from quantmill.config.corpora import Corpus
from quantmill.corpus import build, builtin, dialogue, generate, prompts, seeds
from quantmill.model.tokenizer import Tokenizer
from support import tiny

TOOL = seeds.pool("test").groups[3].tools[0]
ASKED = seeds.Seed("When?", True, follow_ups=["And then?"], tools=[TOOL], answer=(TOOL.name, "At noon"))
END = 2  # SmolLM2 ends a turn with this token.


@pytest.fixture
def encoder(bpe):
    return Tokenizer(transformers.AutoTokenizer.from_pretrained(bpe))


def drawn(split, count):
    streams = (seeds.draw(split, domain, random.Random(0)) for domain in seeds.pool(split).shares)
    return [seed for stream in streams for seed in itertools.islice(stream, count)]


def phrases(texts):
    return {tuple(words[at : at + 7]) for words in map(str.split, texts) for at in range(len(words) - 6)}


def test_the_prompts_are_many_and_all_their_slots_are_filled():
    train = drawn("train", 3000)
    assert len({seed.text for seed in train}) > 7000
    for seed in train + drawn("test", 300):
        assert "<<" not in " ".join([seed.text, seed.system, *seed.follow_ups, *(seed.answer or ())])


def test_the_evaluation_shares_no_prompt_phrase_or_tool_with_the_calibration():
    train, test = drawn("train", 1000), drawn("test", 300)
    seen = {text for seed in train for text in (seed.text, seed.system, *seed.follow_ups)} - {""}
    unseen = {text for seed in test for text in (seed.text, seed.system, *seed.follow_ups)}
    unseen |= {*builtin.passages(), *prompts.probe_text().splitlines()}
    assert not seen & unseen and not phrases(seen) & phrases(unseen)
    tools = [{tool.name for seed in split for tool in seed.tools} for split in (train, test)]
    assert all(tools) and not tools[0] & tools[1]


def test_the_held_out_windows_of_a_calibration_cover_every_domain():
    assert set(seeds.domains("train", 96)[1::4]) == set(seeds.pool("train").shares)


def written(encoder, *replies):
    draft = generate.OpenWindow("tools", iter([dialogue.of(ASKED, encoder)]), 999, 99, encoder, random.Random(0))
    for reply in replies:
        assert not draft.is_done
        for token in [*encoder.text(reply), END]:
            draft.add(token, {END})
    assert draft.is_done
    assert [encoder.decode(draft.tokens[a:b], special=False) for a, b in draft.replies] == list(replies)
    return encoder.decode(draft.tokens)


def test_a_dialogue_is_what_the_template_would_print(encoder):
    encoder.with_template(
        "{{ tools[0].function.name if tools }}{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
        "{% for call in turn.tool_calls %}{{ call.function.name }}({{ call.function.arguments }}){% endfor %}"
        "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    said = {"user": "When?", "assistant": f"{TOOL.name}()", "tool": "At noon"}
    turns = [*said.items(), ("assistant", "Noon"), ("user", "And then?"), ("assistant", "Home")]
    whole = encoder.render([{"role": role, "content": text} for role, text in turns], tools=[TOOL.schema_for_chat()])
    assert written(encoder, f"{TOOL.name}()", "Noon", "Home") == whole.rstrip()


def test_a_template_without_tools_lists_them_and_no_result_comes_without_a_call(encoder):
    text = written(encoder, "No idea", "Home")
    assert TOOL.description in text and "At noon" not in text and "And then?" in text


def test_reasoning_is_switched_on_where_the_seed_asks(encoder):
    encoder.with_template("{{ messages[0].content }}{{ ' <think>' if enable_thinking }}")
    openings = (dialogue.of(seeds.Seed("Why?", True, thinks=thinks), encoder).opening for thinks in (True, False))
    assert [*map(encoder.decode, openings)] == ["Why? <think>", "Why?"]


def test_a_base_model_gets_plain_text(encoder):
    encoder.has_template = False
    plain = dialogue.of(ASKED, encoder)
    assert encoder.decode(plain.opening).endswith("\n\nWhen?\n\n") and not plain.cues


def test_sampling_follows_the_probabilities_above_min_p():
    logits, chance = np.log(np.array([0.005, 0.6, 0.3, 0.095], np.float32)), random.Random(0)
    counts = np.bincount([generate._sample(logits, chance) for _ in range(4000)])
    assert counts[0] == 0 and counts[1:] / 4000 == pytest.approx([0.603, 0.302, 0.095], abs=0.025)


@pytest.mark.parametrize(("shortage", "told"), [("fill", "built-in text fills the rest"), ("shrink", "is smaller")])
def test_own_text_that_runs_out_is_reported(encoder, shortage, told):
    sources = [{"path": "a"}, {"builtin": "generated"}]
    corpus = Corpus.model_validate({"sources": sources, "samples": 16, "length": 64})
    builder = build.Builder("c", corpus, 64, lambda _: [{"text": tiny.prose(1, 12)}], encoder, shortage)
    filled = len(encoder.text(tiny.prose(1, 12))) // 64
    assert len(builder.drafts) == (16 - filled if shortage == "fill" else 8)
    (warning,) = builder.finish().warnings
    assert f"fills {filled} of its 8 windows" in warning and told in warning
