"""This module makes and loads safetensors variants of tiny models, inside a test's own process."""

import numpy as np
import safetensors.torch
import transformers

from quantmill import loader
from quantmill.config import config_file, expansion
from quantmill.evaluate import reload_check
from quantmill.maths.divergence import log_softmax
from quantmill.methods.safetensors import reporting
from quantmill.methods.safetensors.building import Builder
from quantmill.model.streamed import StreamedModel
from quantmill.model.tokenizer import Tokenizer

WINDOWS = np.random.default_rng(0).integers(3, 200, (17, 128)).tolist()
PROBE = WINDOWS.pop()


def builder_for(source, entry, device="cpu", **options):
    (variant,) = expansion.variants(config_file.parse({"models": ["a/b"], "variants": [entry]}))
    scheme = variant.scheme or expansion.Scheme(method=variant.method)
    return Builder(
        StreamedModel(source, device=device), scheme, PROBE, WINDOWS if variant.calibration else [], **options
    )


def make(source, target, entry, device="cpu"):
    """Returns its record and its KLD, after the check that the workflow makes."""
    builder = builder_for(source, entry, device)
    built = builder.quantize(target)
    tokenizer = Tokenizer(transformers.AutoTokenizer.from_pretrained(target))
    checked = reload_check.check(
        loader.load(target, dtype="float32"), tokenizer, reload_check.probe(PROBE, built.logits)
    )
    assert checked.logit_error < (0.01 if source.name == "qwen3_moe" else 1e-3)
    return reporting.describe(builder, built, target, None), kld(builder.model.logits(PROBE), built.logits)


def kld(original, logits):
    log_p, log_q = log_softmax(original), log_softmax(logits)
    return float((np.exp(log_p) * (log_p - log_q)).sum(1).mean())


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()}
