"""This module opens the model, the calibration windows and the probe text of a safetensors job."""

from collections.abc import Iterator
from contextlib import contextmanager

from quantmill.config.expansion import Scheme
from quantmill.corpus import prompts, windows
from quantmill.jobs.harness import Job
from quantmill.methods.safetensors.building import Builder
from quantmill.methods.safetensors.method import PROBE_TOKENS
from quantmill.model import folder, tokenizer
from quantmill.model.streamed import StreamedModel
from quantmill.quant.precision import usual_device
from quantmill.records.jobs import Manifest
from quantmill.records.results import WeightsResult


@contextmanager
def builder(job: Job) -> Iterator[Builder]:
    name, weights = job.spec.key["model"], job.result("weights", WeightsResult)
    encoder = tokenizer.load(weights, name)
    probe = encoder.with_special(prompts.probe_text())[:PROBE_TOKENS]
    tokens = [window.tokens for window in windows.load(job.file("corpus"))] if "corpus" in job.spec.parents else []
    limit_bytes = Manifest.load().max_memory_bytes(job.spec.link)
    with folder.view(weights, name, weights=True) as source:
        folder.stop_at(source, encoder.turn_ends())
        model = StreamedModel(source, trust_remote_code=weights.trust_remote_code, device=usual_device())
        yield Builder(model, Scheme.model_validate(job.spec.settings), probe, tokens, limit_bytes)
