"""`effort: high` improves a rounded file in stages, and keeps each only if no held-out domain gets worse."""

import gc
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from quantmill import files
from quantmill.calibration.source import ModelAndText
from quantmill.calibration.store import SWEEP
from quantmill.calibration.sweep import Sweep
from quantmill.corpus import overlap
from quantmill.corpus.windows import Window
from quantmill.errors import QuantmillError
from quantmill.evaluate import scorer, verify
from quantmill.jobs import progress
from quantmill.maths.divergence import Floats
from quantmill.methods.tuned.decoding import RoundedModel
from quantmill.methods.tuned.effort_costs import refit_share, refit_tokens
from quantmill.methods.tuned.refit import Refitter
from quantmill.methods.tuned.teacher import TeacherStates
from quantmill.methods.tuned.training import Trainer
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.quant import precision
from quantmill.records.results import EffortStage
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.runtime import open_scorers

_log = logging.getLogger(__name__)

FIRST_TOKENS = "first tokens"  # The sweep over first tokens counts as a domain of this name.
_STANDARD_ERRORS = 2  # A domain is worse if its KLD rises by more than this many standard errors.
_FIRST_TOKENS_RISE = 0.1  # The rounding was fitted to the sweep, so any later change raises its KLD a little.
_STAGES = TypeAdapter(list[EffortStage])


class HeldOut(NamedTuple):
    windows: Sequence[Window]
    domains: Sequence[str]  # Each window has one.
    sketches: Path  # This file has the reference's distributions on them.


class _Stage(NamedTuple):
    name: str
    run: Callable[[Path, Path, Sequence[int], Path], None]  # It takes the best file, its copy, windows and a folder.
    windows: Sequence[int]  # These are the numbers of the training windows that it sees.
    start: float  # It takes the job's time from this share to the next.
    stop: float


@dataclass
class Effort:
    writer: GgufWriter
    text: ModelAndText  # This has the training windows.
    states: Path  # This folder has the teacher's states for them.
    held_out: HeldOut
    work: Path  # A run that was stopped goes on from what this folder holds.

    def write(self, output: Path, label: str | None, shares: Sequence[Path] = ()) -> list[EffortStage]:
        """Write the best file, and return what each stage did."""
        journal, order = self.work / "stages.json", self._order()
        if not journal.exists():
            progress.cover(0, 0)
            self.writer.write(self._file(0), label, shares)
            files.write_text(journal, "[]")
        done = _STAGES.validate_json(journal.read_bytes())
        shapes, length = self._in_transformers(self._file(_best(done))).layout.shapes(), len(self.text.windows[0])
        tokens = len(order) * length
        refitted, between = order[: refit_tokens(shapes, tokens) // length], refit_share(shapes, tokens)
        stages = [
            _Stage("refit", self._refit, refitted, 0, between),
            _Stage("training", self._train, order, between, 1),
        ]
        for stage in stages:
            if not stage.windows or any(earlier.name == stage.name for earlier in done):
                continue
            done.append(self._attempt(stage, done))
            files.write_text(journal, _STAGES.dump_json(done).decode())
            files.remove(self.work / stage.name)
            for number in set(range(len(done) + 1)) - {_best(done)}:
                files.remove(self._file(number))
        output.hardlink_to(self._file(_best(done)))
        return done

    def _attempt(self, stage: _Stage, earlier: Sequence[EffortStage]) -> EffortStage:
        name = stage.name
        best, trial, folder = self._file(_best(earlier)), self._file(len(earlier) + 1), self.work / name
        if not folder.exists():
            files.copy(best, trial)
            folder.mkdir()
        progress.cover(stage.start, stage.stop)
        with precision.wide_products():
            stage.run(best, trial, stage.windows, folder)
        progress.cover(stage.stop, stage.stop)
        _free_device()
        ratios, worse = compare(self._klds(best), self._klds(trial))
        tokens = len(stage.windows) * len(self.text.windows[0])
        _log.info("The %s on %d tokens multiplies the held-out KLDs by %s. Worse: %s", name, tokens, ratios, worse)
        is_better = np.log([ratio for domain, ratio in ratios.items() if domain != FIRST_TOKENS]).mean() < 0
        return EffortStage(name=name, tokens=tokens, ratios=ratios, worse=worse, kept=bool(is_better and not worse))

    def _refit(self, _best: Path, trial: Path, numbers: Sequence[int], work: Path) -> None:
        windows = [self.text.windows[number] for number in numbers]
        Refitter(self._in_transformers(trial), self.writer, windows, work).run()

    def _train(self, best: Path, trial: Path, numbers: Sequence[int], work: Path) -> None:
        teacher, windows = TeacherStates(self.states, self.text.windows), self.text.windows
        Trainer(self._in_transformers(best), teacher, windows, numbers, work, self.writer.max_memory_bytes).run(trial)

    def _in_transformers(self, path: Path) -> RoundedModel:
        return RoundedModel(self.text.model(), self.writer.sources, gguf_files.tensors(self.writer.engine, path))

    def _file(self, stage: int) -> Path:
        """Return the place of the file that a stage makes. Stage 0 is the rounding."""
        return self.work / f"{stage}.gguf"

    def _order(self) -> list[int]:
        """Shuffle the training windows, which are sorted by source, and leave out those that repeat held-out text."""
        shared = overlap.common_runs((window.tokens for window in self.held_out.windows), self.text.windows)
        repeated = (overlap.within_runs(tokens, shared).mean() for tokens in self.text.windows)
        order = [number for number, share in enumerate(repeated) if share <= 0.5]
        if len(order) < 2:
            raise QuantmillError("tokens: that leaves fewer than two windows to train on; raise it")
        random.Random(0).shuffle(order)
        return order

    def _klds(self, path: Path) -> dict[str, Floats]:
        """Return the KLD of each held-out token by domain, as the engine runs a file. Each file is scored once.

        Text that training has too, such as a system prompt, is learnt by heart, and so is left out.
        """
        stored = path.with_suffix(".npz")
        if not stored.exists():
            (windows, domains, sketches), engine = self.held_out, self.writer.engine
            trained = (self.text.windows[number] for number in self._order())
            shared = overlap.common_runs((window.tokens for window in windows), trained)
            parts: dict[str, list[Floats]] = {}
            with open_scorers(engine, path, len(windows[0].tokens)) as runtimes:
                numbered = (window.model_copy(update={"document": at}) for at, window in enumerate(windows))
                for passage, scores in scorer.compare(runtimes, numbered, sketches, engine.threads):
                    is_new = ~overlap.within_runs(passage.tokens, shared)[passage.positions + 1]
                    if is_new.any():
                        parts.setdefault(domains[passage.document], []).append(scores.kld[is_new])
            with verify.open_for_sweep(engine, path) as runtime:
                parts[FIRST_TOKENS] = list(Sweep.load(self.writer.statistics.folder / SWEEP).klds(runtime))
            with files.staged(stored) as staged, staged.open("wb") as file:
                np.savez(file, np.array(list(parts)), *map(np.concatenate, parts.values()))
        with np.load(stored) as arrays:
            names, *klds = arrays.values()
        return dict(zip(names.tolist(), klds, strict=True))


def compare(before: dict[str, Floats], after: dict[str, Floats]) -> tuple[dict[str, float], list[str]]:
    """Return the ratio of two files' KLDs on each domain, and the domains on which the second is worse."""
    ratios, worse = {}, []
    for domain, klds in before.items():
        ratios[domain] = round(float((after[domain].mean() + 1e-9) / (klds.mean() + 1e-9)), 4)
        rises = after[domain] - klds
        allowed = _FIRST_TOKENS_RISE * klds.mean() if domain == FIRST_TOKENS else 0
        if rises.mean() > allowed + _STANDARD_ERRORS * rises.std() / np.sqrt(len(rises)):
            worse.append(domain)
    return ratios, worse


def _free_device() -> None:
    """Give the GPU's memory back, since the engine is about to need it."""
    gc.collect()
    if precision.usual_device() != "cpu":
        precision.free_bytes(precision.usual_device())


def _best(stages: Sequence[EffortStage]) -> int:
    return max((number for number, stage in enumerate(stages, 1) if stage.kept), default=0)
