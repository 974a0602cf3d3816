"""A run of small operations on a GPU is replayed as one CUDA graph, so that they cost one launch in all.

A faulty capture gives wrong numbers and no error, so each graph is compared with the plain operations before its use.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantmill.errors import QuantmillError

_MOST_GRAPHS = 64  # Each keeps its inputs and outputs on the device.


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: list[Tensor]


class Replayer:
    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._pool: Any = None

    def run(self, name: Hashable, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return what the function gives. The results are valid only until the next call.

        The function must depend on nothing but `name` and its inputs. It is recorded when it meets some shapes again.
        """
        if not _can_record(inputs[0]):
            return function(*inputs)
        if (key := (name, *(tensor.shape for tensor in inputs))) not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                self._graphs, self._pool = {}, None
            self._graphs[key] = None
            return function(*inputs)
        recorded = self._graphs[key] = self._graphs[key] or self._record(function, inputs)
        for kept, given in zip(recorded.inputs, inputs, strict=True):
            kept.copy_(given)
        recorded.graph.replay()
        return recorded.outputs

    def _record(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> _Graph:
        kept = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        expected, graph = function(*kept), torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()  # The graphs never run together, so they share one.
        with torch.cuda.graph(graph, pool=self._pool):
            outputs = function(*kept)
        graph.replay()
        if not float((outputs[0] - expected[0]).norm()) <= 0.01 * float(expected[0].norm()):
            raise QuantmillError(
                "a CUDA graph gave other results than its operations do; please report it with the versions of "
                "torch and the driver, and set CUDA_VISIBLE_DEVICES to nothing to round on the CPU"
            )
        return _Graph(graph, kept, outputs)


def _can_record(tensor: Tensor) -> bool:
    return tensor.is_cuda
