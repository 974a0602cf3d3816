"""This module calls the steps behind a tuned variant directly, without a workflow."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from quantmill import files
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import SWEEP, Statistics
from quantmill.calibration.sweep import Sweep
from quantmill.corpus.windows import Window
from quantmill.evaluate import scorer, verify
from quantmill.methods.gguf_layout import prepare_calibration
from quantmill.methods.tuned import budget
from quantmill.methods.tuned.allocation import allocate
from quantmill.methods.tuned.effort import Effort, HeldOut
from quantmill.methods.tuned.teacher import write_states
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model import tokenizer
from quantmill.records.results import CalibrateResult
from quantmill.runtimes.llamacpp.runtime import open_runtime
from support import tiny


class Tuner:
    def __init__(self, engine, source, samples=48, length=64):
        self.engine, self.source, self.reference = engine, source, tiny.convert(engine, source)
        encoder = tokenizer.load(tiny.pinned(source), "tiny")
        self.windows, self.held_out = (
            [
                Window(source=0, text=encoder.decode(tokens), tokens=tokens)
                for tokens in np.reshape(encoder.text(tiny.prose(seed, 400))[: count * length], (count, -1)).tolist()
            ]
            for seed, count in ((1, samples), (2, 8))
        )
        self.folder = Path(f"{source}.statistics")

    @property
    def text(self):
        return ModelAndText(self.source, [window.tokens for window in self.windows])

    def calibrate(self, folder, **options):
        found = prepare_calibration(self.engine, self.text, self.reference, folder, **options)
        found.run()
        return CalibrateResult(**found.summary)

    @property
    def statistics(self):
        if not self.folder.exists():
            self.calibrate(self.folder)
        return Statistics.load(self.folder)

    def make(self, target, keep=(), fold=False, effort="normal"):
        allocation = allocate(budget.resolve(self.engine, self.reference, target, keep), self.statistics, fold=fold)
        path = Path(f"{self.source}.tuned.gguf")
        rounding = GgufWriter(self.engine, self.reference, self.statistics, allocation)
        if effort == "high":
            path.unlink(missing_ok=True)
            with files.scratch(path) as scratch:
                self.stages = self.effort(rounding, scratch).write(path, None)
        else:
            rounding.write(path)
        return path, allocation

    def effort(self, writer, work):
        """Return a high effort that trains on the calibration's windows, and is judged on two made-up domains."""
        states, sketches = work / "states", work / "sketches"
        states.mkdir()
        write_states(self.text, states)
        with open_runtime(self.engine, self.reference, length=len(self.held_out[0].tokens)) as runtime:
            scorer.score_reference([runtime], self.held_out, sketches, 1)
        domains = [("even", "odd")[number % 2] for number in range(len(self.held_out))]
        return Effort(writer, self.text, states, HeldOut(self.held_out, domains, sketches), work)

    def sweep(self, path):
        sweep = Sweep.load(self.statistics.folder / SWEEP)
        return verify.read_back(self.engine, path, "tuned", recipe=False, sweep=sweep).first_tokens

    def kld(self, path):
        return float(self.token_klds(path).mean())

    def token_klds(self, path):
        return (self._expected.exp() * (self._expected - self._log_probabilities(path))).sum(-1)

    @cached_property
    def _expected(self):
        return self._log_probabilities(self.reference)

    def _log_probabilities(self, path):
        with open_runtime(self.engine, path, length=len(self.held_out[0].tokens)) as runtime:
            logits = [np.array(part) for window in self.held_out for part in runtime.logits(window.tokens)]
        return torch.from_numpy(np.concatenate(logits)).log_softmax(-1)
