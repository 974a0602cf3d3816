"""A `fit` target with RAM has one budget for the GPUs, one for the host, and a limit on the time of a token.

llama.cpp keeps the experts of the first layers on the host, and after those whole layers. Each such offload divides
the tensors between the two budgets, so the offloads are compared by the least loss that each allows. Time is charged
to the bytes that a token reads, and it reads only a few of the experts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantmill.config.hardware import Device
from quantmill.fit import anatomy, memory, offload, speed
from quantmill.fit.anatomy import Anatomy, Sizes
from quantmill.fit.setup import Setup
from quantmill.quant import allocation
from quantmill.records.allocation import TargetMachine

_MOST_SLOWDOWN = 2  # Where even the smallest file is slow, the best one may still take this many times as long.
# A GPU needs room to borrow the host's largest layer, so it can pay to give no tensor there more bits than this.
_CEILINGS_BITS = (math.inf, 6.6, 5.6, 4.6, 3.5, 2.7, 0)
_SAMPLES = 7  # The search looks at this many offloads before it narrows its range.

Options = Mapping[str, Mapping[str, int]]  # This gives the bytes of each tensor in each type that it may have.
Picks = NDArray[np.intp]  # This has the index of each tensor's type.


def _slowest_tps(model: Anatomy, smallest: Sizes, setup: Setup, asked_tps: float | None) -> float:
    """Return the speed that a file must keep, which is the one asked for, or else a usable one where that is cheap."""
    return asked_tps or min(setup.min_tps, _settled_tps(model, smallest, setup) / _MOST_SLOWDOWN)


def _settled_tps(model: Anatomy, sizes: Sizes, setup: Setup) -> float:
    return offload.decode_tps(model, sizes, offload.settle(model, sizes, setup))


def _largest_layer_bytes(model: Anatomy, sizes: Sizes, setup: Setup) -> int:
    """Return the most that one layer takes of a GPU. It is not divided, so that much can go unused on all but one."""
    cache_bytes = max(memory.kv_bytes(model, setup)) + memory.recurrent_bytes(model, setup)
    return cache_bytes + max(sizes.layer_bytes[:-1]) + max(sizes.expert_bytes[setup.cpu_experts :])


@dataclass(frozen=True)
class _Room:
    """This is what one offload leaves for the tensors that have a choice of types."""

    on_host: NDArray[np.bool_]
    allowed: NDArray[np.bool_]  # Each tensor may have these of its types.
    gpu_bytes: int
    host_bytes: int
    seconds: NDArray[np.float64]  # A token takes this long to read each tensor in each type.
    most_seconds: float

    def groups(self) -> list[tuple[NDArray[np.bool_], int]]:
        return [(~self.on_host, self.gpu_bytes), (self.on_host, self.host_bytes)]

    def is_fast(self, picks: Picks) -> bool:
        return bool(allocation.picked(self.seconds, picks).sum() <= self.most_seconds)


class Placer:
    """This chooses the types with which a machine runs a model best."""

    def __init__(self, machine: TargetMachine, options: Options) -> None:
        self._machine, self._options = machine, options
        self._setup = Setup.of(machine.target, (Device(**fields) for fields in machine.devices))
        self._model, self._stored = anatomy.anatomy(machine.outline), machine.outline.tensor_bytes()
        tensors = {tensor.name: tensor for tensor in machine.outline.tensors}
        head = len(self._model.layers) - 1
        self._layers = np.array([head if tensors[name].layer is None else tensors[name].layer for name in options])
        self._is_expert = np.array(["_exps." in name for name in options])
        unread = anatomy.not_loaded(machine.outline, unified=False)
        self._is_read = np.array([name not in unread for name in options])
        self._bytes = allocation.table([list(sizes.values()) for sizes in options.values()])
        self._bits = 8 * self._bytes / np.array([[tensors[name].elements] for name in options])
        self.smallest = self._sizes(self._bytes.min(1))
        self.smallest_tps = _settled_tps(self._model, self.smallest, self._setup)
        self._least_tps = _slowest_tps(self._model, self.smallest, self._setup, machine.target.min_tps)

    def has_room(self) -> bool:
        return any(self._room(setup, 0) for setup in self._offloads())

    def choose(self, losses: Mapping[str, Mapping[str, float]]) -> dict[str, str] | None:
        """Return the types with the least loss, or None if even the smallest do not fit."""
        lost = allocation.table([[losses[name][kind] for kind in sizes] for name, sizes in self._options.items()])

        def total(picks: Picks) -> float:
            return float(allocation.picked(lost, picks).sum())

        best: Picks | None = None
        for ceiling in _CEILINGS_BITS:
            if rooms := [room for setup in self._offloads() if (room := self._room(setup, ceiling))]:
                room = _lowest(rooms, lambda room: total(self._relaxed(room, lost)[0]))
                picks = self._filled(room, lost)
                if best is not None and total(picks) > 1.1 * total(best):  # A lower ceiling would only be worse.
                    break
                best = picks if best is None else min(best, picks, key=total)
                if total(best) <= lost.min(1).sum():
                    break
        if best is None:
            return None
        return {name: list(sizes)[pick] for (name, sizes), pick in zip(self._options.items(), best, strict=True)}

    def _offloads(self) -> list[Setup]:
        """List the setups that `offload.least` chooses from, in its order."""
        depth = len(self._model.layers) - 1
        found = [replace(self._setup, cpu_experts=count) for count in range(depth + 1 if self._model.experts else 1)]
        return found + [replace(found[-1], gpu_layers=count) for count in range(depth, 0, -1)]

    def _sizes(self, tensor_bytes: NDArray[np.int64]) -> Sizes:
        every = self._stored | dict(zip(self._options, tensor_bytes.tolist(), strict=True))
        sizes = anatomy.sizes(self._machine.outline, every, self._machine.outline.header_bytes + sum(every.values()))
        return replace(sizes, companion_bytes=(self._machine.taken_bytes, self._machine.taken_bytes))

    def _room(self, setup: Setup, ceiling_bits: float) -> _Room | None:
        """Return the budgets of an offload, unless the smallest types exceed one. They hold for any allowed types."""
        model, smallest = self._model, self._bytes.min(1)
        first = 0 if setup.gpu_layers is None else len(model.layers) - setup.gpu_layers
        on_host = (self._layers < first) | (self._is_expert & (self._layers < setup.cpu_experts)) | ~self._is_read
        is_capped = on_host & self._is_read
        allowed = (self._bits <= ceiling_bits) | (self._bytes == smallest[:, None]) | ~is_capped[:, None]
        largest = np.where(allowed, self._bytes, 0).max(1)
        sizes = self._sizes(largest)
        *gpus, host = shares = memory.place(model, sizes, setup)

        def spare_bytes(share: memory.DeviceShare) -> int:
            return (share.capacity_bytes or 0) - share.total_bytes[1]

        gpu_bytes = sum(map(spare_bytes, gpus)) + largest[~on_host].sum()
        gpu_bytes -= (len(gpus) - 1) * _largest_layer_bytes(model, sizes, setup)
        host_bytes = spare_bytes(host) + largest[on_host].sum()
        if smallest[~on_host].sum() > gpu_bytes or smallest[on_host].sum() > host_bytes:
            return None

        def token_seconds(own: Sizes) -> float:
            return 1 / speed.Estimator(model, own, setup, shares).decode_tps(setup.context)

        # Time is linear in bytes, so the price of each kind of byte shows when that kind is left out.
        whole_seconds, prices = token_seconds(sizes), np.zeros(len(largest))
        for side in (~on_host, is_capped):
            for kind in (side & self._is_expert, side & ~self._is_expert):
                if kind.any():
                    saved_seconds = whole_seconds - token_seconds(self._sizes(np.where(kind, 0, largest)))
                    prices[kind] = saved_seconds / largest[kind].sum()
        most_seconds = 1 / self._least_tps - (whole_seconds - prices @ largest)
        room = _Room(on_host, allowed, int(gpu_bytes), int(host_bytes), prices[:, None] * self._bytes, most_seconds)
        return room if room.is_fast(self._bytes.argmin(1)) else None

    def _relaxed(self, room: _Room, lost: NDArray[np.float64]) -> tuple[Picks, NDArray[np.float64]]:
        """Let each tensor choose for itself, at the lowest price of time that keeps the limit.

        The second result has the losses with that price added.
        """

        def at(price: float) -> tuple[Picks, NDArray[np.float64]]:
            charged, picks = np.where(room.allowed, lost + price * room.seconds, np.inf), self._bytes.argmin(1)
            for group, budget_bytes in room.groups():
                picks[group] = allocation.relaxed(self._bytes[group], charged[group], budget_bytes)
            return picks, charged

        best = at(0)
        if room.is_fast(best[0]):
            return best
        low, high = -30.0, 30.0  # These bound the logarithm of the price.
        best = at(math.exp(high))
        for _ in range(14):
            middle = (low + high) / 2
            found = at(math.exp(middle))
            best, low, high = (found, low, middle) if room.is_fast(found[0]) else (best, middle, high)
        return best

    def _filled(self, room: _Room, lost: NDArray[np.float64]) -> Picks:
        """Spend what the relaxed choice leaves of both budgets, unless that makes the file too slow."""
        relaxed, charged = self._relaxed(room, lost)
        picks, counts = relaxed.copy(), [len(sizes) for sizes in self._options.values()]
        for group, budget_bytes in room.groups():
            if len(rows := np.flatnonzero(group)):
                columns = [np.flatnonzero(room.allowed[row, : counts[row]]) for row in rows]
                pairs = list(zip(rows, columns, strict=True))
                options = [list(zip(self._bytes[row, own], charged[row, own], strict=True)) for row, own in pairs]
                chosen = allocation.choose(options, budget_bytes)
                picks[rows] = [own[pick] for own, pick in zip(columns, chosen, strict=True)]
        return picks if room.is_fast(picks) else relaxed


def _lowest(rooms: Sequence[_Room], loss: Callable[[_Room], float]) -> _Room:
    """Return the room with the lowest loss, which falls and then rises as the offload grows."""
    loss_at = cache(lambda index: loss(rooms[index]))
    low, high = 0, len(rooms) - 1
    while True:
        step = math.ceil((high - low + 1) / _SAMPLES)
        best = min([*range(low, high, step), high], key=loss_at)
        if step == 1:
            return rooms[best]
        low, high = max(low, best - step + 1), min(high, best + step - 1)


def estimate_bytes(model: Anatomy, largest: Sizes, smallest: Sizes, setup: Setup, asked_tps: float | None) -> int:
    """Estimate a file's size before any calibration, or return 0 if none fits. Experts gain bits half as fast."""

    def between(low: Sequence[int], high: Sequence[int], percent: int) -> tuple[int, ...]:
        return tuple(least + (most - least) * percent // 100 for least, most in zip(low, high, strict=True))

    def grown(percent: int) -> Sizes:
        dense = between(smallest.layer_bytes, largest.layer_bytes, min(100, 2 * percent) if model.experts else percent)
        experts = between(smallest.expert_bytes, largest.expert_bytes, percent)
        file_bytes = largest.file_bytes - sum(largest.layer_bytes + largest.expert_bytes) + sum(dense + experts)
        return replace(largest, file_bytes=file_bytes, layer_bytes=dense, expert_bytes=experts)

    least_tps = _slowest_tps(model, smallest, setup, asked_tps)

    def is_usable(percent: int) -> bool:
        return offload.runs(model, grown(percent), setup) and _settled_tps(model, grown(percent), setup) >= least_tps

    return grown(memory.most(100, is_usable)).file_bytes if is_usable(0) else 0
