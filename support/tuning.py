"""This module calls the steps behind a tuned variant directly, without a workflow."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from quantmill import files
from quantmill.corpus.windows import Window
from quantmill.evaluate import verify
from quantmill.evaluate.first_tokens import Sweep
from quantmill.methods.tuned import allocating, budget, making
from quantmill.methods.tuned.statistics import SWEEP, Statistics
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
        return making.Source(self.source, [window.tokens for window in self.windows])

    def calibrate(self, folder, **options):
        with making.calibration(self.engine, self.text, self.reference, folder, **options) as found:
            found.run()
        return CalibrateResult(**found.summary)

    @property
    def statistics(self):
        if not self.folder.exists():
            self.calibrate(self.folder)
        return Statistics.load(self.folder)

    def make(self, target, keep=(), fold=False, effort="normal"):
        allocation = allocating.allocate(
            budget.resolve(self.engine, self.reference, target, keep), self.statistics, fold=fold
        )
        path = Path(f"{self.source}.tuned.gguf")
        rounding = making.Rounding(self.engine, self.reference, self.statistics, allocation)
        if effort == "high":
            with files.scratch(path) as scratch:
                rounding.write_in_order(path, None, self.text, scratch)
        else:
            rounding.write(path)
        return path, allocation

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
