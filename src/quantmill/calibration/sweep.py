"""A sweep opens one short text with each of many tokens in turn, to find a file that fails after some of them.

The reference's distributions come from the calibration, so checking a file never runs the reference.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.maths import divergence as maths
from quantmill.records.results import FirstTokens
from quantmill.runtimes.runtime import Runtime, TokenRun

WINDOWS, LENGTH = 40, 48
SCORED = 40  # Only this many positions at the end count, since what the first token means still sways the others.
TOGETHER = 8  # This many windows share a pass over the weights.

# A first token fails if its KLD is above this multiple of the median, plus a margin for files that hardly stray.
_MOST_RATIO, _MARGIN = 3, 0.02


class Sweep(NamedTuple):
    openers: NDArray[np.str_]  # This spells the token in which each window differs from the others.
    windows: NDArray[Any]  # The shape is [windows, LENGTH].
    sketches: maths.Sketch  # These are the reference's distributions, [windows, SCORED].

    def save(self, path: Path) -> None:
        with files.staged(path) as staged, staged.open("wb") as file:
            np.savez(file, *self)

    @staticmethod
    def load(path: Path) -> "Sweep":
        with np.load(path) as arrays:
            return Sweep(*arrays.values())

    def check(self, runtime: Runtime) -> FirstTokens:
        """Score a file, whose runtime has room for `TOGETHER` windows."""
        klds = np.concatenate(list(self.klds(runtime))).reshape(self.sketches.shape).mean(1)
        median = float(np.median(klds))
        return FirstTokens(
            tokens=len(klds),
            median_kld=median,
            worst_kld=float(klds.max()),
            worst_token=str(self.openers[klds.argmax()]),
            failed=self.openers[klds > _MOST_RATIO * median + _MARGIN].tolist(),
        )

    def klds(self, runtime: Runtime) -> Iterator[maths.Floats]:
        """Yield the KLD at each scored position, a few at a time."""
        sketches, done = self.sketches.ravel(), 0
        for first in range(0, len(self.windows), TOGETHER):
            runtime.reset()
            windows = self.windows[first : first + TOGETHER].tolist()
            for logits in runtime.feed([TokenRun(number, window, SCORED) for number, window in enumerate(windows)]):
                if not np.isfinite(logits).all():
                    opener = str(self.openers[done // SCORED])
                    raise QuantmillError(f"the output is not finite on a text that opens with {opener!r}; add bits")
                yield maths.kld(sketches[done : done + len(logits)], maths.distributions(logits))
                done += len(logits)
