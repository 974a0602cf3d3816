"""This module makes and loads safetensors variants of tiny models, inside a test's own process."""

from pathlib import Path

import numpy as np
import safetensors.torch
import transformers

from quantmill import files, loader
from quantmill.calibration import allocation, stages
from quantmill.calibration.layout import Layout
from quantmill.calibration.store import Statistics
from quantmill.config import config_file, expansion
from quantmill.evaluate import reload_check
from quantmill.maths.divergence import log_softmax
from quantmill.methods.safetensors.method import method_of
from quantmill.methods.safetensors.quantizer import Quantizer
from quantmill.model.streamed import StreamedModel
from quantmill.model.tokenizer import Tokenizer
from quantmill.schema import fingerprint

WINDOWS = np.random.default_rng(0).integers(3, 200, (17, 128)).tolist()
PROBE = WINDOWS.pop()


def calibrate(source, folder, windows=WINDOWS, device="cpu"):
    """Return the statistics of a model that has no GGUF, which are gathered unless the folder has them."""
    if not folder.exists():
        layout = Layout(StreamedModel(source, device=device, exact=False))
        with files.staged(folder) as part:
            stages.prepare(layout, Tokenizer(transformers.AutoTokenizer.from_pretrained(source)), windows, part).run()
    return Statistics.load(folder)


def builder_for(source, entry, device="cpu", windows=WINDOWS, probe=PROBE, statistics=None, **options):
    """Return a quantizer. The variants of one source share the statistics that lie beside it."""
    (variant,) = expansion.variants(config_file.parse({"models": ["a/b"], "variants": [entry]}))
    scheme = variant.scheme or expansion.Scheme(method=variant.method)
    if not statistics and method_of(scheme).needs_calibration(scheme):
        statistics = calibrate(source, Path(f"{source}.statistics-{fingerprint(windows)[:8]}"), windows)
    return Quantizer(StreamedModel(source, device=device), scheme, probe, statistics, windows, **options)


def quantize(builder, target):
    """Write a variant within its budget, if it has one, and return the written folder and its record."""
    types, predicted = None, None
    if method_of(builder.scheme).targets:
        types, predicted = allocation.allocate(builder.sensitivity(), builder.scheme)
    built = builder.quantize(target, types)
    return built, builder.describe(built, predicted)


def make(source, target, entry, device="cpu", **options):
    """Returns its record and its KLD, after the check that the workflow makes."""
    builder = builder_for(source, entry, device, **options)
    built, record = quantize(builder, target)
    tokenizer = Tokenizer(transformers.AutoTokenizer.from_pretrained(target))
    checked = reload_check.check(
        loader.load(target, dtype="float32", packed=False), tokenizer, reload_check.probe(builder.probe, built.logits)
    )
    assert checked.logit_error < (0.01 if source.name == "qwen3_moe" else 1e-3)
    return record, kld(builder.model.logits(builder.probe), built.logits)


def kld(original, logits):
    log_p, log_q = log_softmax(original), log_softmax(logits)
    return float((np.exp(log_p) * (log_p - log_q)).sum(1).mean())


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()}
