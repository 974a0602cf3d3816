"""A knapsack chooses one option for each tensor, so that the losses sum to the least within a budget of bytes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

FILL = 0.995  # An allocation uses at least this share of its budget, if any can.

_BINS = 8192
_HIGHEST_PRICE = 3.0  # One percent of time is worth at most this many percent of loss.

Option = tuple[int, float]  # An option has a size in bytes and a loss.


def choose(options: Sequence[Sequence[Option]], budget_bytes: int, least_bytes: int = 0) -> list[int]:
    """Return an index into each list, with a total of at most `budget_bytes` and if possible `least_bytes` or more.

    This multiple-choice knapsack is solved by dynamic programming. Totals are exact; of those that fall into one bin
    only the most promising is kept, as judged by the price of a byte in the relaxed problem.
    """
    sizes = [np.array([size for size, _ in choices], np.int64) for choices in options]
    losses = [np.array([loss for _, loss in choices], np.float64) for choices in options]
    extras = [size - size.min() for size in sizes]
    floor = sum(int(size.min()) for size in sizes)
    if floor > budget_bytes:
        raise ValueError(f"the smallest options take {floor} bytes")
    room = min(budget_bytes - floor, sum(int(extra.max()) for extra in extras))
    price, width = _price(extras, losses, room), room // _BINS + 1

    order = sorted(range(len(options)), key=lambda index: -extras[index].max())  # Small tensors fill up at the end.
    spent, lost = np.zeros(1, np.int64), np.zeros(1)
    origins = []
    for index in order:
        spent, lost = np.add.outer(spent, extras[index]).ravel(), np.add.outer(lost, losses[index]).ravel()
        fitting = np.flatnonzero(spent <= room)
        kept = fitting if index == order[-1] else fitting[_best_of_bins(spent[fitting], lost[fitting], price, width)]
        spent, lost = spent[kept], lost[kept]
        origins.append(kept.astype(np.int32))

    full = np.flatnonzero(spent >= min(least_bytes - floor, room))
    state = int(full[lost[full].argmin()] if len(full) else lost.argmin())
    chosen = [0] * len(options)
    for index, origin in zip(reversed(order), reversed(origins), strict=True):
        state, chosen[index] = divmod(int(origin[state]), len(extras[index]))
    return chosen


def choose_in_time(
    options: Sequence[Sequence[Option]], times: Sequence[Sequence[float]], limit: float, *bounds_bytes: int
) -> list[int]:
    """Choose as `choose` does, with the lowest price on time that keeps the sum of `times` within `limit`.

    If it would cost too much to keep that, the limit is exceeded.
    """

    def priced(price: float) -> tuple[list[int], bool]:
        charged = [
            [(size, loss + price * time) for (size, loss), time in zip(*pair, strict=True)]
            for pair in zip(options, times, strict=True)
        ]
        picks = choose(charged, *bounds_bytes)
        return picks, sum(own[pick] for own, pick in zip(times, picks, strict=True)) <= limit

    best, fast = priced(0)
    if fast:
        return best
    unit = sum(choices[pick][1] for choices, pick in zip(options, best, strict=True)) / limit
    low, high = 0.0, _HIGHEST_PRICE
    best, _ = priced(unit * high)
    for _ in range(6):
        picks, fast = priced(unit * (middle := (low + high) / 2))
        best, low, high = (picks, low, middle) if fast else (best, middle, high)
    return best


def _best_of_bins(spent: NDArray[np.int64], lost: NDArray[np.float64], price: float, width: int) -> NDArray[np.int64]:
    bins, scores = spent // width, lost + price * spent
    best, winners = np.full(_BINS, np.inf), np.full(_BINS, -1)
    np.minimum.at(best, bins, scores)
    tied = np.flatnonzero(scores == best[bins])
    np.maximum.at(winners, bins[tied], tied)
    return winners[winners >= 0]


def _price(extras: Sequence[NDArray[np.int64]], losses: Sequence[NDArray[np.float64]], room: int) -> float:
    """Return the loss per byte at which the tensors, each choosing for itself, just fit."""
    low, high = -100.0, 20.0  # These bound the logarithm of the price.
    for _ in range(30):
        middle = (low + high) / 2
        picks = (extra[(loss + np.exp(middle) * extra).argmin()] for extra, loss in zip(extras, losses, strict=True))
        low, high = (low, middle) if sum(picks) <= room else (middle, high)
    return float(np.exp(high))
