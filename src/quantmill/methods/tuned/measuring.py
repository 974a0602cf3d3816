"""From what was observed in one part of the model to its factors and predicted losses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from quantmill.config import gguf_types
from quantmill.errors import QuantmillError
from quantmill.methods.tuned.folds import Fold
from quantmill.methods.tuned.matching import Match
from quantmill.methods.tuned.observing import Gradients, Inputs
from quantmill.methods.tuned.statistics import Measurement, Statistics
from quantmill.quant import balance, sensitivity
from quantmill.quant.factor import Factor, factorize
from quantmill.quant.grids import STEP, Grid

_WORTHWHILE_SHARE = 0.97  # of the loss, that must be left at most when rows make up for each other
_TRIAL_ELEMENTS = 2**26  # of the Hessians that are tried together


@dataclass
class Part:
    """Losses are measured with the Hessians of the tokens `seen` so far. The held-out ones join them afterwards."""

    name: str
    seen: Inputs
    tokens: int  # that have gradients

    def __post_init__(self) -> None:
        self._trial = {name: factorize(moments, STEP, together=STEP) for name, moments in self.seen.moments.items()}
        self._folds: dict[str, list[str]] = {}
        self._scales: dict[str, Tensor] = {}

    def balance(self, folds: Sequence[Fold], parameters: Mapping[str, Tensor]) -> None:
        for producer, consumers in folds:
            if measured := [match for match in consumers if match.tensor.name in self.seen.owners]:
                weights = [match.weights(parameters) for match in measured]
                importance = self._trial[self.seen.owners[measured[0].tensor.name]].importance
                if producer.endswith("norm.weight"):  # one set of scales for all the experts
                    weights = [matrices.flatten(0, 1)[None] for matrices in weights]
                    importance = importance.mean(0, keepdim=True)
                self._scales[producer] = balance.column_scales(weights, importance)
                self._folds[producer] = [match.tensor.name for match in consumers]

    def prepare(self, matches: Sequence[Match], parameters: Mapping[str, Tensor]) -> dict[str, Gradients]:
        scales = {name: self._scales[producer] for producer, names in self._folds.items() for name in names}
        prepared = {}
        for match in matches:
            if (tensor := match.tensor).name in self.seen.owners:
                weights = match.weights(parameters)
                own = scales.get(tensor.name, weights.new_ones(1, 1)).expand(tensor.matrices, tensor.columns)
                prepared[tensor.name] = Gradients.empty(tensor, weights, own, self.tokens)
        return prepared

    def finish(self, held_out: Inputs, gradients: Mapping[str, Gradients], grids: Mapping[str, Grid], to: Path) -> None:
        losses = self._losses(gradients, grids)
        self._trial.clear()
        active = {name: mean(moments.counts) / self.tokens for name, moments in held_out.moments.items()}
        factors: dict[str, Factor] = {}
        for name, moments in self.seen.moments.items():
            if name in held_out.moments:
                moments.merge(held_out.moments.pop(name))
            factors[f"inputs/{name}"] = factorize(moments, STEP, together=STEP, scales=gradients[name].scales)

        statistics = Statistics(to, folds=self._folds)
        for name, found in gradients.items():
            share, band, owner = 1.0, None, self.seen.owners[name]
            if found.halves:
                factor, measured = sensitivity.row_factor(found.halves, found.sketch.sizes)
                if measured < _WORTHWHILE_SHARE:
                    factors[f"outputs/{name}"], share, band = factor, measured, factor.step
            figures = {kind: (plain, share * compensated) for kind, (plain, compensated) in losses[name].items()}
            unreached = [index for index, count in enumerate(self.seen.moments[owner].counts) if not count]
            statistics.tensors[name] = Measurement(self.name, owner, band, figures, unreached, min(1, active[owner]))
        statistics.save(self.name, factors, self._scales)

    def _losses(
        self, gradients: Mapping[str, Gradients], grids: Mapping[str, Grid]
    ) -> dict[str, dict[str, sensitivity.Losses]]:
        alike: dict[torch.Size, list[str]] = {}
        for name, found in gradients.items():
            if not (found.sketch.sizes.isfinite().all() and found.sketch.gradients.isfinite().all()):
                raise QuantmillError(f"the weights or gradients of {name} are not finite; check the model's weights")
            alike.setdefault(found.sketch.sample.shape, []).append(name)
        losses: dict[str, dict[str, sensitivity.Losses]] = {}
        for (matrices, _, columns), names in alike.items():
            offered = {kind: grids[kind] for kind in gguf_types.candidates(columns) if kind in grids}
            count = max(1, _TRIAL_ELEMENTS // (matrices * columns**2))
            for batch in (names[first : first + count] for first in range(0, len(names), count)):
                trials = [
                    sensitivity.Trial(
                        gradients[name].sketch, self._trial[self.seen.owners[name]], gradients[name].scales
                    )
                    for name in batch
                ]
                losses.update(zip(batch, sensitivity.predict(trials, offered, self.tokens), strict=True))
        return losses
