"""The activations and gradients of one block become its factors and its predicted losses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from quantmill.calibration.folds import Fold, Norm
from quantmill.calibration.gradients import Gradients
from quantmill.calibration.hessians import ActivationStatistics
from quantmill.calibration.layout import Layout
from quantmill.calibration.memory import compensates_rows
from quantmill.calibration.store import Statistics, TensorStatistics
from quantmill.errors import QuantmillError
from quantmill.model.matrices import Matrix
from quantmill.quant import balance, factor, sensitivity
from quantmill.quant.factor import Factor, factorize
from quantmill.quant.grids import STEP
from quantmill.quant.sensitivity import Estimate
from quantmill.quant.sinks import FIRST_CANDIDATES, TOKENS_PER_CANDIDATE, Candidates, Sinks

_WORTHWHILE_SHARE = 0.97  # Rows make up for each other only if that leaves at most this share of the loss.
BANDS = 12  # Rows that make up for each other are cut into about this many bands.
_TRIAL_ELEMENTS = 2**26  # The Hessians that are tried together have at most this many entries.


@dataclass
class BlockStatistics:
    """This measures a block, or the tensors outside the blocks."""

    name: str
    layout: Layout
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
        sums = {}
        for matrix in (matrix for matrix in matrices if matrix.name in self.inputs.owners):
            output_hessian = compensates_rows(matrix.name, matrix.shape[1], self.tokens)
            own = sums[matrix.name] = Gradients.empty(matrix, parameters, output_hessian=output_hessian)
            own.costliest = Candidates.empty(self.tokens // TOKENS_PER_CANDIDATE, matrix.shape[2], own.energy.device)
            own.costliest_first = Candidates.empty(FIRST_CANDIDATES, matrix.shape[2], own.energy.device)
        return sums

    def finish(self, held_out: ActivationStatistics, gradients: Mapping[str, Gradients], folder: Path) -> None:
        """Predict the losses, and write them to `folder` with the factors. A tensor without gradients is left out."""
        gradients = {name: found for name, found in gradients.items() if any(found.sketch.passages)}
        factors = self._factors()
        estimates = self._estimates(factors, gradients)
        arrays = self._arrays(held_out)
        arrays |= {f"costs/{name}": own.compensated_importance() for name, own in factors.items()}
        if self.refactorizes:
            for name in self.inputs.moments.keys() & held_out.moments.keys():
                self.inputs.moments[name].merge(held_out.moments[name])
            factors.clear()
            factors = self._factors()

        statistics = Statistics(folder, folds=self._folds)
        stored = {f"inputs/{name}": own for name, own in factors.items()}
        for name, found in gradients.items():
            share, band, owner = 1.0, None, self.inputs.owners[name]
            if found.halves:
                outputs, measured = sensitivity.row_factor(found.halves, found.sketch.sizes, BANDS)
                if measured < _WORTHWHILE_SHARE:
                    stored[f"outputs/{name}"], share, band = outputs, measured, outputs.step
                    if found.rows is not None:
                        arrays[f"rows/{name}"] = found.rows[None].clone()
            arrays[f"sample/{name}"] = found.sketch.sample.bfloat16()
            estimate = estimates[name]
            statistics.tensors[name] = TensorStatistics(
                part=self.name,
                parameter=found.parameter,
                inputs=owner,
                band=band,
                reordered=found.rows is not None,
                losses={kind: (plain, share * compensated) for kind, (plain, compensated) in estimate.losses.items()},
                level=share * estimate.level,
                growth=estimate.growth,
                coarse_loss=float(found.coarse_loss) / self.tokens,
                unreached=[index for index, count in enumerate(self.inputs.moments[owner].counts) if not count],
                active=min(1, mean(held_out.moments[owner].counts) / self.tokens) if owner in held_out.moments else 0,
            )
        statistics.save(self.name, stored, arrays)

    def _factors(self) -> dict[str, Factor]:
        factors = {}
        for name, moments in self.inputs.moments.items():
            step = math.gcd(moments.diagonal.shape[1], STEP)
            factors[name] = factorize(moments, step, together=step)
        return factors

    def _arrays(self, held_out: ActivationStatistics) -> dict[str, Tensor]:
        """Return the scales of the folds, the sinks, and what an importance matrix holds, by their stored names."""
        arrays = {f"scales/{name}": scales for name, scales in self._scales.items()}
        for name, sinks in self._sinks.items():
            arrays |= {f"sinks/{name}/{key}": array for key, array in sinks._asdict().items()}
        for name in self.inputs.moments:
            both = [side.moments[name] for side in (self.inputs, held_out) if name in side.moments]
            arrays[f"squares/{name}"] = torch.stack([own.squares for own in both]).sum(0)
            arrays[f"counts/{name}"] = torch.tensor([own.counts for own in both]).sum(0)
        return arrays

    def _estimates(self, inputs: Mapping[str, Factor], gradients: Mapping[str, Gradients]) -> dict[str, Estimate]:
        """Round each tensor's sample on trial. Those with one shape and the same grids are tried together."""
        alike: dict[tuple[torch.Size, tuple[str, ...]], list[str]] = {}
        for name, found in gradients.items():
            if not (found.sketch.sizes.isfinite().all() and found.sketch.gradients.isfinite().all()):
                raise QuantmillError(f"the weights or gradients of {name} are not finite; check the model's weights")
            shape = found.sketch.sample.shape
            alike.setdefault((shape, tuple(self.layout.grids(name, shape[2]))), []).append(name)
        estimates: dict[str, Estimate] = {}
        for ((matrices, _, columns), _), names in alike.items():
            grids, count = self.layout.grids(names[0], columns), max(1, _TRIAL_ELEMENTS // (matrices * columns**2))
            for batch in (names[first : first + count] for first in range(0, len(names), count)):
                trials = [sensitivity.Trial(gradients[name].sketch, inputs[self.inputs.owners[name]]) for name in batch]
                estimates.update(zip(batch, sensitivity.estimate(trials, grids, self.tokens), strict=True))
        return estimates
