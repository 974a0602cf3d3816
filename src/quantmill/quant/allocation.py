"""A knapsack chooses one option for each tensor, so that the losses sum to the least within a budget of bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

FILL = 0.995  # An allocation uses at least this share of its budget, if any can.

_BINS = 8192
_LOG_PRICES = (-100.0, 20.0)  # The logarithm of the loss that a byte is worth lies between these.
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
    price, width = _price(table(extras), table(losses), room), room // _BINS + 1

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


def table(rows: Sequence[Sequence[Any] | NDArray[Any]]) -> NDArray[Any]:
    """Return the values of each tensor's options as one array. A row with fewer options repeats its first."""
    width = max(map(len, rows))
    return np.array([[*row, *[row[0]] * (width - len(row))] for row in rows])


def picked(values: NDArray[Any], picks: NDArray[np.intp]) -> NDArray[Any]:
    return values[np.arange(len(values)), picks]


def relaxed(sizes: NDArray[np.int64], losses: NDArray[np.float64], budget_bytes: int) -> NDArray[np.intp]:
    """Return the options that the tensors choose, each for itself, at the lowest price of a byte that lets them fit."""
    best: NDArray[np.intp] = losses.argmin(1)
    if picked(sizes, best).sum() <= budget_bytes:
        return best
    extras = sizes - sizes.min(1, keepdims=True)
    return _picks(extras, losses, _price(extras, losses, budget_bytes - sizes.min(1).sum()))


def frontier(options: Sequence[Sequence[Option]]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return rising totals of bytes, from the smallest to that of the best options, and the least loss of each."""
    sizes, losses = (table([[option[part] for option in own] for own in options]) for part in (0, 1))
    extras = sizes - sizes.min(1, keepdims=True)
    prices = [*np.exp(np.arange(_LOG_PRICES[1], _LOG_PRICES[0], -0.1)), 0.0]
    totals = {
        picked(sizes, picks).sum(): picked(losses, picks).sum()
        for picks in (_picks(extras, losses, price) for price in prices)
    }
    return np.array(list(totals)), np.array(list(totals.values()))


def _picks(extras: NDArray[np.int64], losses: NDArray[np.float64], price: float) -> NDArray[np.intp]:
    return (losses + price * extras).argmin(1)  # type: ignore[no-any-return]


def _price(extras: NDArray[np.int64], losses: NDArray[np.float64], room: int) -> float:
    """Return the loss per byte at which the tensors, each choosing for itself, just fit."""
    low, high = _LOG_PRICES
    for _ in range(30):
        middle = (low + high) / 2
        fits = picked(extras, _picks(extras, losses, np.exp(middle))).sum() <= room
        low, high = (low, middle) if fits else (middle, high)
    return float(np.exp(high))
