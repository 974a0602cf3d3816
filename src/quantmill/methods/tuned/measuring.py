"""This module turns the activations and gradients of one part of the model into its factors and predicted losses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from quantmill.config import gguf_types
from quantmill.errors import QuantmillError
from quantmill.methods.calibration.folds import Fold, Norm
from quantmill.methods.calibration.statistics import ActivationStatistics
from quantmill.methods.tuned.gradients import Gradients
from quantmill.methods.tuned.statistics import Measurement, Statistics
from quantmill.model.matrices import Matrix
from quantmill.quant import balance, factor, sensitivity
from quantmill.quant.codebooks import GGUF_GRIDS
from quantmill.quant.factor import Factor, factorize
from quantmill.quant.grids import STEP
from quantmill.quant.sinks import FIRST_CANDIDATES, TOKENS_PER_CANDIDATE, Candidates, Sinks

_WORTHWHILE_SHARE = 0.97  # Rows make up for each other only if that leaves at most this share of the loss.
BANDS = 12  # Rows that make up for each other are cut into about this many bands.
_TRIAL_ELEMENTS = 2**26  # The Hessians that are tried together have at most this many entries.


@dataclass
class Part:
    """This measures a block, or the tensors outside the blocks."""

    name: str
    inputs: ActivationStatistics
    tokens: int  # This many tokens are held out, and have gradients.
    refactorizes: bool = False  # The held-out tokens join the Hessians once they have served to predict the losses.

    def __post_init__(self) -> None:
        self._folds: dict[str, list[str]] = {}
        self._scales: dict[str, Tensor] = {}
        self._sinks: dict[str, Sinks] = {}

    def weigh_sinks(self, gradients: Mapping[str, Gradients]) -> None:
        """Add attention sinks to the Hessians. Tensors that share one get the sinks of whichever suffers most."""
        for owner, moments in self.inputs.moments.items():
            readers = (found for name, found in gradients.items() if self.inputs.owners[name] == owner)
            sinks = max((reader.sinks() for reader in readers), key=lambda own: own.share)
            moments.add_sinks(sinks)
            self._sinks[owner] = sinks

    def balance(self, folds: Sequence[Fold], parameters: Mapping[str, Tensor]) -> None:
        """Choose the scales of each fold, which make the columns of its consumers alike.

        Losses are predicted without them, since most files are not folded.
        """
        for producer, _, consumers in folds:
            if measured := [matrix for matrix in consumers if matrix.name in self.inputs.owners]:
                weights = [matrix.weights(parameters) for matrix in measured]
                importance = factor.importance(self.inputs.moments[self.inputs.owners[measured[0].name]])
                if isinstance(producer, Norm):  # A norm has one set of scales for all the experts.
                    importance = importance.mean(0, keepdim=True)
                self._scales[producer.name] = balance.column_scales(weights, importance)
                self._folds[producer.name] = [matrix.name for matrix in consumers]

    def prepare(self, matrices: Sequence[Matrix], parameters: Mapping[str, Tensor]) -> dict[str, Gradients]:
        """Return empty sums of gradients for the matrices that the forward pass reached."""
        reached = (matrix for matrix in matrices if matrix.name in self.inputs.owners)
        sums = {}
        for matrix in reached:
            own = sums[matrix.name] = Gradients.empty(matrix, parameters, self.tokens)
            own.costliest = Candidates.empty(self.tokens // TOKENS_PER_CANDIDATE, matrix.shape[2], own.energy.device)
            own.costliest_first = Candidates.empty(FIRST_CANDIDATES, matrix.shape[2], own.energy.device)
        return sums

    def finish(self, held_out: ActivationStatistics, gradients: Mapping[str, Gradients], to: Path) -> None:
        def factors() -> dict[str, Factor]:
            return {name: factorize(moments, STEP, together=STEP) for name, moments in self.inputs.moments.items()}

        inputs = factors()
        losses = self._losses(inputs, gradients)
        active = {name: mean(moments.counts) / self.tokens for name, moments in held_out.moments.items()}
        arrays = {f"scales/{name}": scales for name, scales in self._scales.items()}
        for name, sinks in self._sinks.items():
            arrays |= {f"sinks/{name}/{key}": array for key, array in sinks._asdict().items()}
        for name, moments in self.inputs.moments.items():
            both = [moments, *([held_out.moments.pop(name)] if name in held_out.moments else [])]
            arrays[f"squares/{name}"] = torch.stack([own.squares for own in both]).sum(0)
            arrays[f"counts/{name}"] = torch.tensor([own.counts for own in both]).sum(0)
            if self.refactorizes and both[1:]:
                moments.merge(both.pop())
        if self.refactorizes:
            inputs.clear()
            inputs = factors()

        statistics, stored = Statistics(to, folds=self._folds), {f"inputs/{name}": own for name, own in inputs.items()}
        for name, found in gradients.items():
            share, band, owner = 1.0, None, self.inputs.owners[name]
            if found.halves:
                outputs, measured = sensitivity.row_factor(found.halves, found.sketch.sizes, BANDS)
                if measured < _WORTHWHILE_SHARE:
                    stored[f"outputs/{name}"], share, band = outputs, measured, outputs.step
            figures = {kind: (plain, share * compensated) for kind, (plain, compensated) in losses[name].items()}
            unreached = [index for index, count in enumerate(self.inputs.moments[owner].counts) if not count]
            statistics.tensors[name] = Measurement(self.name, owner, band, figures, unreached, min(1, active[owner]))
        statistics.save(self.name, stored, arrays)

    def _losses(
        self, inputs: Mapping[str, Factor], gradients: Mapping[str, Gradients]
    ) -> dict[str, dict[str, sensitivity.Losses]]:
        alike: dict[torch.Size, list[str]] = {}
        for name, found in gradients.items():
            if not (found.sketch.sizes.isfinite().all() and found.sketch.gradients.isfinite().all()):
                raise QuantmillError(f"the weights or gradients of {name} are not finite; check the model's weights")
            alike.setdefault(found.sketch.sample.shape, []).append(name)
        losses: dict[str, dict[str, sensitivity.Losses]] = {}
        for (matrices, _, columns), names in alike.items():
            offered = {kind: GGUF_GRIDS[kind] for kind in gguf_types.candidates(columns) if kind in GGUF_GRIDS}
            count = max(1, _TRIAL_ELEMENTS // (matrices * columns**2))
            for batch in (names[first : first + count] for first in range(0, len(names), count)):
                trials = [sensitivity.Trial(gradients[name].sketch, inputs[self.inputs.owners[name]]) for name in batch]
                losses.update(zip(batch, sensitivity.estimate(trials, offered, self.tokens), strict=True))
        return losses
