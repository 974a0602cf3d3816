"""This module checks that a converted model gives the same token ids and logits as its source in transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.corpus import prompts
from quantmill.errors import QuantmillError, one_line
from quantmill.evaluate.likelihood import common_length
from quantmill.maths.divergence import log_softmax
from quantmill.model import folder, tokenizer
from quantmill.model.hollow import Holes
from quantmill.model.streamed import StreamedModel
from quantmill.records.results import ParityResult, WeightsResult
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.runtimes.llamacpp.runtime import LlamaRuntime, open_runtime
from quantmill.runtimes.runtime import Logits

PROBE_TOKENS = 256
LEAST_LIMIT = 0.01
NOISE_FACTOR = 3  # The limit is this many times the error that bfloat16 activations cause in transformers.


def check(engine: Engine, gguf: Path, model: WeightsResult, name: str, *, hollow: bool = False) -> ParityResult:
    """Compare a GGUF with its source. If it is `hollow`, the source's experts are zero where its own are."""
    source_tokenizer = tokenizer.load(model, name)
    tokens = source_tokenizer.with_special(prompts.probe_text())
    tokens = tokens[: min(PROBE_TOKENS, model.pin.shape.context or PROBE_TOKENS)]
    with open_runtime(engine, gguf, length=len(tokens), check=True) as runtime:
        mismatch = token_mismatch(source_tokenizer, runtime)
        tokens = [token for token in tokens if token < runtime.vocab_size]
        converted = np.concatenate(list(runtime.logits(tokens)))
    with folder.view(model, name, weights=True) as files:
        config = folder.text_config(folder.read_json(files / "config.json"))
        try:
            source = StreamedModel(files, trust_remote_code=model.trust_remote_code)
            if hollow:
                source.checkpoint = Holes(source.checkpoint).as_zeros()
            original = source.logits(tokens)
        except (ValueError, ImportError, OSError, TypeError, AttributeError) as problem:
            raise QuantmillError(
                f"transformers cannot run {name} ({one_line(problem)}); {folder.remote_code_advice(model)}"
            ) from problem
        if not (np.isfinite(original).all() and np.isfinite(converted).all()):
            raise QuantmillError(f"the output of {name} is not finite; check its weights")

        shared = min(original.shape[1], converted.shape[1], source_tokenizer.size)  # Either vocabulary may be padded.
        original, converted = original[:, :shared], converted[:, :shared]
        errors = logit_errors(original, converted)
        error, limit = typical(errors), LEAST_LIMIT
        if error > limit:  # A deep model may magnify mere rounding beyond any fixed limit.
            noise = typical(logit_errors(original, source.logits(tokens, rounded=True)[:, :shared]))
            limit = max(limit, NOISE_FACTOR * noise)

    log_p, log_q = log_softmax(original), log_softmax(converted)
    kld = max(0.0, float((np.exp(log_p) * (log_p - log_q)).sum(axis=-1).mean()))
    if mismatch is None and error > limit:
        mismatch = (
            f"its logits differ from transformers' by {error:.1%} (limit {limit:.1%}, KLD {kld:.2g}): "
            f"{_likely_cause(config, from_the_start=errors[0] > limit)}"
        )
    return ParityResult(tokens=len(tokens), logit_error=error, kld=kld, mismatch=mismatch, engine=engine.info)


def logit_errors(original: Logits, converted: Logits) -> Logits:
    """Return the standard deviation of the difference over that of the logits, at each position.

    Unlike KLD this does not shrink when a model is very sure or very unsure.
    """
    errors: Logits = (original - converted).std(axis=-1) / np.maximum(original.std(axis=-1), 1e-12)
    return errors


def typical(errors: Logits) -> float:
    """Return the median error of the later half of the positions.

    A wrong rotary embedding shows only there, and the median forgives the tokens that rounding sends to other experts.
    """
    return float(np.median(errors[len(errors) // 2 :]))


def token_mismatch(source: tokenizer.Tokenizer, runtime: LlamaRuntime) -> str | None:
    text = prompts.probe_text()
    expected, found = source.with_special(text), runtime.tokenize(text, add_special=True)
    if expected != found:
        if expected[1:] == found or found[1:] == expected:
            side = "transformers" if len(expected) > len(found) else "llama.cpp"
            return (
                f"its token ids differ: only {side} starts a text with BOS; make add_bos_token in "
                "tokenizer_config.json agree with the post_processor in tokenizer.json"
            )
        at = common_length(expected, found)
        return (
            f"its token ids differ at {source.decode(expected[at : at + 4])!r}: transformers gives "
            f"{expected[at : at + 4]} and llama.cpp {found[at : at + 4]}; check that the tokenizer files belong "
            "together, or try a newer engine"
        )
    added = source.added_tokens()
    for token in sorted({token for tokens in source.template_tokens() for token in tokens} & added.keys()):
        if (found := runtime.tokenize(added[token], add_special=False)) != [token]:
            return (
                f"its token ids differ: the chat template's {added[token]!r} is {token} in transformers and {found} "
                "in llama.cpp; list it as a special token in tokenizer.json and tokenizer_config.json"
            )
    return None


def _likely_cause(config: Mapping[str, Any], *, from_the_start: bool) -> str:
    if config.get("model_type") in ("qwen3_moe", "qwen3_next") and not config.get("norm_topk_prob"):
        return "norm_topk_prob is off in config.json, but llama.cpp always normalizes this model's expert weights"
    # The first token attends to itself alone, so nothing about positions can affect it.
    if from_the_start:
        return (
            "they differ from the first token on, so a weight, an activation or a scale in config.json was "
            "converted wrongly; try a newer engine"
        )
    if (scalar := config.get("query_pre_attn_scalar")) not in (None, config.get("head_dim")):
        return f"query_pre_attn_scalar is {scalar} in config.json, but llama.cpp takes that scale from the shape"
    return (
        "the first token agrees and later ones do not, so the rope or attention settings in config.json were "
        "converted wrongly; try a newer engine"
    )
