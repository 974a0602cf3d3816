"""The lm-eval model, on both runtimes, against lm-eval's own `hf` model."""

import json
import subprocess
from contextlib import ExitStack

import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from quantmill.backends.llamacpp import open_gguf
from quantmill.backends.transformers import open_folder
from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks.model import RuntimeLM
from quantmill.model.tokenizer import Tokenizer
from quantmill.runtimes.llamacpp.runtime import LlamaRuntime
from support import items, tiny
from support.project import BIN

LENGTH = 96
STEM = tiny.prose(3, 2)
PAIRS = [(f"{STEM} {row['query']}", f" {choice}") for row in items.choices(5) for choice in row["choices"]]
PAIRS += [("", "no context"), ("ends in a space ", "here"), (tiny.prose(4, 40), " cut short"), *PAIRS[:2]]
KINDS = {"llama": {}, "gemma3_text": tiny.GEMMA, "qwen3_next": tiny.HYBRID}


def ask(lm, method, arguments):
    return getattr(lm, method)([Instance(method, {}, tuple(given), 0) for given in arguments])


@pytest.fixture(scope="module", params=KINDS)
def models(request, engine, bpe, spm, tmp_path_factory):
    """Ours on libllama and on transformers, and lm-eval's."""
    folder = tmp_path_factory.mktemp("scored") / request.param
    tokenizer = spm if request.param == "llama" else bpe
    source = tiny.model(folder, tokenizer, request.param, torch.float32, **KINDS[request.param])
    with ExitStack() as stack:
        opened = [open_gguf(engine, tiny.convert(engine, source))]
        opened.append(open_folder(str(source), dtype="float32", trust_remote_code=False))
        ours = [RuntimeLM(*stack.enter_context(backend)[:2], LENGTH, sequences=6) for backend in opened]
        yield ours, HFLM(str(source), device="cpu", dtype="float32", max_length=LENGTH)


def test_likelihoods_are_those_of_hf(models):
    ours, theirs = models
    texts = [[tiny.prose(5, 30)], ["short"]]
    expected, rolling = ask(theirs, "loglikelihood", PAIRS), ask(theirs, "loglikelihood_rolling", texts)
    for lm in ours:
        found = ask(lm, "loglikelihood", PAIRS)
        assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], abs=0.02)
        assert ask(lm, "loglikelihood_rolling", texts) == pytest.approx(rolling, rel=1e-3)
        assert [lm.is_cut(*pair) for pair in PAIRS[-4:-2]] == [False, True]


def test_answers_decoded_together_are_those_of_hf(models):
    ours, theirs = models
    requests = [
        (f"{STEM} {tiny.prose(seed, 1).split()[0]}", {"until": ["e"] * (seed % 2), "max_gen_toks": 3 + seed})
        for seed in range(9)
    ]
    expected = [text.strip() for text in ask(theirs, "generate_until", requests)]
    assert len(set(expected)) > 1
    for lm, most_misses in zip(ours, (1, 0), strict=True):  # llama.cpp's F16 cache can tip a near tie
        found = [text.strip() for text in ask(lm, "generate_until", requests)]
        assert sum(a != b for a, b in zip(found, expected, strict=True)) <= most_misses, (found, expected)


def test_a_shared_prefix_is_evaluated_once(engine, llama_gguf, monkeypatch):
    fed, feed = [], LlamaRuntime.feed
    monkeypatch.setattr(LlamaRuntime, "feed", lambda self, pieces: fed.append(pieces) or feed(self, pieces))
    with open_gguf(engine, llama_gguf) as backend:
        lm = RuntimeLM(*backend)
        ask(lm, "loglikelihood", PAIRS[:20])
        inputs = [tuple(lm.tok_encode(context + rest)[:-1]) for context, rest in PAIRS[:20]]
        prefixes = {tokens[: end + 1] for tokens in inputs for end in range(len(tokens))}
        assert sum(len(piece.tokens) for pieces in fed for piece in pieces) == len(prefixes)
        assert len(fed) < 10

        chat = lm.apply_chat_template([{"role": "user", "content": "hi"}])
        assert chat.startswith("<s>") and lm.tok_encode(chat).count(lm.prefix_token_id) == 1
        with pytest.raises(QuantmillError, match="num_beams is not supported"):
            ask(lm, "generate_until", [("a", {"num_beams": 4})])
        sampled = ask(lm, "generate_until", [("a", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 6})] * 3)
        assert len(set(sampled)) == 3


def test_a_choice_that_merges_with_its_prompt_is_scored_from_the_last_common_token(bpe):
    lm = RuntimeLM(None, Tokenizer(transformers.AutoTokenizer.from_pretrained(bpe)), LENGTH)
    lm._score = lambda pairs, _keep: scored.extend(pairs) or []
    scored, pairs = [], [("Two cat", "s"), ("Two cat", "s sat"), ("cat", "s"), ("Two cats", "."), ("Two cats", " sat")]
    ask(lm, "loglikelihood", pairs)
    assert [tuple(map(lm._tokenizer.decode, pair)) for pair in scored] == [
        ("Two", " cats"),
        ("Two", " cats sat"),
        (lm._tokenizer.decode([lm.prefix_token_id]), "cats"),
        *pairs[3:],
    ]
    assert [lm.is_merged(*pair) for pair in pairs] == [True, True, True, False, False]
    with pytest.raises(QuantmillError, match="ends in 'Two cats' has an empty choice"):
        ask(lm, "loglikelihood", [("Two cats", "")])


@pytest.mark.slow
def test_lm_evals_own_command_finds_the_model(llama, llama_gguf, here):
    task = {"task": "mine", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": items.write(here / "items.jsonl", items.choices(8))}}
    task |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
    (here / "mine.yaml").write_text(json.dumps(task))
    words = ["run", "--model", "quantmill", "--model_args", f"pretrained={llama_gguf}", "--tasks", "mine.yaml"]
    done = subprocess.run([BIN / "lm-eval", *words, "--output_path", "out"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(next((here / "out").rglob("results*.json")).read_text())
    assert results["n-samples"]["mine"]["effective"] == 8 and 0 <= results["results"]["mine"]["acc,none"] <= 1


@pytest.mark.parametrize(
    ("system", "drops"), [("turn.content", False), ("''", True), ("raise_exception('no system')", True)]
)
def test_a_description_that_the_chat_template_leaves_out_is_noticed(bpe, system, drops):
    own = transformers.AutoTokenizer.from_pretrained(bpe)
    own.chat_template = (
        f"{{% for turn in messages %}}{{{{ {system} if turn.role == 'system' else 'Q' }}}}{{% endfor %}}"
    )
    lm = RuntimeLM(None, Tokenizer(own), 64)
    rendered = lm.apply_chat_template([{"role": "system", "content": "Pick one."}, {"role": "user", "content": "Q"}])
    assert (rendered, lm.drops_system) == ("Q" if drops else "Pick one.Q", drops)
