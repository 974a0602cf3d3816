"""Each down projection is refitted to cancel the error that the rounded model has built up in its hidden states.

That error comes from all earlier tensors, and part of it can be predicted from the projection's inputs. The windows
pass through each block twice, with its original weights and with the file's. Only one block is held at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from quantmill import files
from quantmill.calibration.walk import HIDDEN, CalibrationWalk, batched
from quantmill.methods.tuned.decoding import RoundedModel
from quantmill.methods.tuned.effort_costs import REFITTED, refit_footprint
from quantmill.methods.tuned.rounding import Piece, TensorRounder
from quantmill.methods.tuned.writer import GgufWriter
from quantmill.model.bfloat16 import Bfloat16Matmuls
from quantmill.model.hooks import MatmulHooks
from quantmill.model.matrices import Matrix
from quantmill.model.stored import StoredTensor
from quantmill.quant.regression import Regression, capped
from quantmill.quant.sinks import Sinks

_ROUNDED = "rounded"  # This names the hidden states of the rounded model in a walk.
# Some windows are left out of each regression, and give the length of its step.
_CHECKED_EVERY, _MOST_CHECKED_TOKENS = 8, 16384
_LONGEST_STEP = 1.5

Parameters = Mapping[str, Tensor]


class RefitRounder(TensorRounder):
    """This rounds a tensor as usual, but for a change to its weights."""

    def can_refit(self, name: str) -> bool:
        return REFITTED in name and name in self._compensated

    def sinks(self, name: str) -> Sinks:
        return self._statistics.sinks(name, self._device)

    def load_unrounded(self, source: StoredTensor, view: Matrix, parameters: Parameters) -> None:
        """Give a parameter the weights that the file would have without rounding, which folds may have scaled."""
        piece = Piece(source, source, 0, range(source.rows))
        view.assign(parameters, 0, slice(None), self._folded(piece, super()._unrounded(piece)))

    def write_changed(self, source: StoredTensor, target: StoredTensor, changes: Tensor) -> None:
        self._changes = changes
        self.write([source], [target], quiet=True)
        del self._changes

    def _unrounded(self, piece: Piece) -> Tensor:
        changes = self._changes[piece.rows.start : piece.rows.stop]
        return super()._unrounded(piece) + changes / self._folded(piece, torch.ones_like(changes))


class Refitter:
    def __init__(
        self,
        file: RoundedModel,
        writer: GgufWriter,
        windows: Sequence[Sequence[int]],
        work: Path,
    ) -> None:
        """The folder `work` keeps the hidden states, so that a refit that was stopped goes on at its block."""
        length = len(windows[0])
        count = refit_footprint(file.layout.shapes(), length).fit(file.model, writer.max_memory_bytes)
        checked = max(1, min(len(windows) // _CHECKED_EVERY, _MOST_CHECKED_TOKENS // length))
        self._checked, self._fitted = batched(range(checked), count), batched(range(checked, len(windows)), count)
        self._walk = CalibrationWalk(file.model, windows, self._checked + self._fitted, work)
        self._file, self._rounder, self._counter = (
            file,
            writer.rounder(RefitRounder, file.model.device),
            work / "blocks",
        )

    def run(self) -> None:
        """Change the file in place."""
        walk = self._walk
        if not self._counter.exists():
            self._embed()
            files.write_text(self._counter, "0")
        done = int(self._counter.read_text())
        for index in tqdm(range(done, walk.depth), "Refitting", walk.depth, initial=done, unit="block"):
            with walk.holding(index) as parameters:
                self._block(index, parameters)
            files.write_text(self._counter, str(index + 1))
            for kind in (HIDDEN, _ROUNDED):
                walk.discard(kind, index)

    def _embed(self) -> None:
        walk = self._walk
        with walk.holding(walk.depth) as parameters:
            walk.embed()
            for view in self._file.views(None, parameters):
                if view.is_looked_up:
                    self._file.load_matrix(view, parameters)
            for batch in walk.batches:
                walk.write(_ROUNDED, 0, batch, walk.layers.embed(walk.tokens(batch)))

    def _block(self, index: int, parameters: Parameters) -> None:
        walk, file = self._walk, self._file
        views, norms = file.views(index, parameters), file.norms(index, parameters)
        walk.forward(range(index, index + 1))
        refitted = [view for view in views if self._rounder.can_refit(view.name)]
        for norm in norms:
            file.load_norm(norm, parameters)
        for view in views:
            if view in refitted:
                self._rounder.load_unrounded(file.reference[view.name], view, parameters)
            else:
                file.load_matrix(view, parameters)
        if refitted:
            steps = self._regress(index, parameters, refitted)
            length = self._step_length(index, parameters, steps)
            for view, step in steps.items():
                self._rounder.write_changed(file.reference[view.name], file.rounded[view.name], step.mul_(length))
            for view in refitted:
                file.load_matrix(view, parameters)
        with Bfloat16Matmuls(parameters):
            for batch in walk.batches:
                walk.write(_ROUNDED, index + 1, batch, self._run(index, batch))

    def _regress(self, index: int, parameters: Parameters, views: Sequence[Matrix]) -> dict[Matrix, Tensor]:
        """Return a step for each of these matrices that any token reaches."""
        device, generator = self._file.model.device, torch.Generator().manual_seed(index)
        regressions = {view: Regression.empty(*view.shape[1:], device) for view in views}
        products: list[tuple[str, Tensor, list[Tensor]]] = []

        def watch(parameter: str, _matrix: int, inputs: Tensor) -> Callable[[Tensor], None]:
            gradients: list[Tensor] = []
            products.append((parameter, inputs.flatten(0, -2), gradients))
            return gradients.append

        with Bfloat16Matmuls(parameters):
            for batch in self._fitted:
                with torch.enable_grad(), MatmulHooks({v.parameter: parameters[v.parameter] for v in views}, watch):
                    output = self._run(index, batch)
                if not products:
                    continue
                errors, weights = self._errors(index, batch, output)
                signs = 2.0 * torch.randint(2, output.shape[2:], generator=generator).to(device) - 1
                for direction in (errors, signs):
                    torch.autograd.backward(output, direction * weights, retain_graph=True)
                for parameter, inputs, gradients in products:
                    for view in (view for view in views if view.parameter == parameter):
                        descents, probes = (own.flatten(0, -2)[:, view.rows] for own in gradients)
                        regressions[view].add(inputs[:, view.columns], descents, probes)
                products.clear()
        reached = {view: own for view, own in regressions.items() if any(own.moments.counts)}
        for view, own in reached.items():
            own.moments.add_sinks(self._rounder.sinks(view.name))
        return {view: own.step() for view, own in reached.items()}

    def _step_length(self, index: int, parameters: Parameters, steps: Mapping[Matrix, Tensor]) -> float:
        """Take the steps, and return the multiple of them that would serve the checked windows best.

        Much of a step is noise, which the windows that it was fitted to do not show.
        """
        along, squares = 0.0, 0.0
        with Bfloat16Matmuls(parameters):
            before = [self._run(index, batch) for batch in self._checked]
        for view, step in steps.items():
            view.assign(parameters, 0, slice(None), view.weights(parameters)[0] + step)
        with Bfloat16Matmuls(parameters):
            for batch, output in zip(self._checked, before, strict=True):
                errors, weights = self._errors(index, batch, output)
                moves = (self._run(index, batch) - output) * weights
                along, squares = along + float((errors * moves).sum()), squares + float(moves.square().sum())
        return min(max(along / squares, 0.0), _LONGEST_STEP) if squares > 0 else 0.0

    def _errors(self, index: int, batch: range, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return what a block's output lacks, times each token's weight, and those weights.

        The next norm divides a hidden state by its size, so errors count in proportion to that.
        """
        wanted = self._walk.read(HIDDEN, index + 1, batch)
        weights = wanted.square().mean(2, keepdim=True).clamp(min=1e-30).rsqrt()
        errors = (wanted - output.detach().view_as(wanted)) * weights
        return errors * capped(errors.norm(dim=2, keepdim=True)), weights

    def _run(self, index: int, batch: range) -> Tensor:
        return self._walk.run(index, self._walk.read(_ROUNDED, index, batch))
