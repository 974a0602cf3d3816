"""This module checks that a saved checkpoint, loaded as users load it, is the model that was quantized."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quantmill.errors import QuantmillError
from quantmill.evaluate import chat, parity
from quantmill.model.tokenizer import Tokenizer
from quantmill.records.checkpoints import Probe, ReloadResult
from quantmill.runtimes.runtime import Logits, Runtime

_PROBE_COLUMNS = 128
# The probe was computed in float32, and transformers unpacks experts in 16 bits whatever it computes in.
_LIMITS = {torch.float32: 0.05, torch.float16: 0.05, torch.bfloat16: 0.15}
_ANSWER_TOKENS = 16


def probe(tokens: Sequence[int], logits: Logits) -> Probe:
    if not np.isfinite(logits).all():
        raise QuantmillError("the quantized model's output is not finite; check the weights, or use more bits")
    stride = max(1, logits.shape[1] // _PROBE_COLUMNS)
    return Probe(tokens=list(tokens), stride=stride, logits=logits[:, ::stride].tolist())


@torch.no_grad()
def check(module: Any, tokenizer: Tokenizer, before: Probe) -> ReloadResult:
    """Compare a loaded model's logits with those before saving. This turns its activation quantization off."""
    prompt = chat.prompts(tokenizer, 0)[0].tokens if tokenizer.has_template else before.tokens
    ids = torch.tensor([prompt], device=module.device)
    written = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=_ANSWER_TOKENS, do_sample=False)
    for layer in module.modules():
        layer.quantization_enabled = False
    logits = module(input_ids=torch.tensor([before.tokens], device=module.device)).logits[0, :, :: before.stride]
    error = checked_error(before, logits.float().cpu().numpy(), _LIMITS[module.dtype])
    return ReloadResult(logit_error=error, answer=tokenizer.decode(written[0, len(prompt) :].tolist()))


def check_walked(runtime: Runtime, before: Probe) -> ReloadResult:
    """Compare the logits of a model that is too large to load. It writes no answer."""
    logits = np.concatenate(list(runtime.logits(before.tokens)))[:, :: before.stride]
    return ReloadResult(logit_error=checked_error(before, logits, _LIMITS[torch.float32]), answer="")


def checked_error(before: Probe, logits: Logits, limit: float, runtime: str = "transformers") -> float:
    error = parity.typical(parity.logit_errors(np.array(before.logits, np.float32), logits))
    if not error <= limit:
        raise QuantmillError(
            f"once loaded, its logits differ by {error:.1%} from those before saving, so {runtime} does not read "
            "this layout as it was written; use another method for this model, and please report it"
        )
    return error
