"""This measures how much compensation gains on unseen text, as a function of the tokens that its Hessian has.

python -m benchmarks.tokens MODEL --text FILE --prose FILE [--block N] [--windows 8 16 32 ...] [--type Q4_K]

Only the blocks up to the chosen one are run, so a wide model is affordable. Half of the calibration is `--text`, and
half is the built-in code. A figure is the squared error of a matrix's outputs, over that of plain rounding.
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks import texts
from quantmill.corpus import builtin
from quantmill.model.walk import ReachedError
from quantmill.quant import solver
from quantmill.quant.codebooks import GGUF_GRIDS
from quantmill.quant.factor import factorize
from quantmill.quant.grids import STEP, Grid
from quantmill.quant.moments import Moments
from quantmill.quant.wavefront import Wavefront

_MATRICES = ("mlp.up_proj", "mlp.down_proj")
_LENGTH, _ROWS = 512, 256


def feed(model: torch.nn.Module, windows: Iterable[list[int]], listen: Callable[[str, Tensor], None]) -> None:
    """Show `listen` the inputs of the last block's matrices, each scaled to unit length as in calibration."""

    def hook(name: str, inputs: Tensor) -> None:
        listen(name, torch.nn.functional.normalize(inputs[0], dim=1))
        if name == _MATRICES[-1]:
            raise ReachedError

    with contextlib.ExitStack() as hooks:
        for name in _MATRICES:
            layer = model.layers[-1].get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, given, name=name: hook(name, given[0])))
        for window in windows:
            with contextlib.suppress(ReachedError):
                model(torch.tensor([window]), use_cache=False)


def ratios(weights: Tensor, moments: Moments, grid: Grid, unseen: dict[str, Tensor]) -> dict[str, float]:
    inputs = factorize(moments, STEP, together=STEP)
    both = Wavefront(inputs).solve(weights, grid), solver.plain(weights, grid, inputs.importance)
    losses = {name: [(x @ found.errors[0].T).square().sum() for found in both] for name, x in unseen.items()}
    return {name: float(compensated / plain) for name, (compensated, plain) in losses.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--prose", type=Path, required=True, help="WikiText-2's test set")
    parser.add_argument("--block", type=int, default=1)
    parser.add_argument("--windows", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256], help="of 512 tokens")
    parser.add_argument("--type", default="Q4_K", choices=GGUF_GRIDS)
    args = parser.parse_args()
    config, tokenizer = AutoConfig.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    config.num_hidden_layers = args.block + 1
    model = AutoModel.from_pretrained(args.model, config=config, dtype=torch.float32)

    def cut(text: str) -> list[list[int]]:
        tokens = tokenizer(text).input_ids
        return [tokens[first : first + _LENGTH] for first in range(0, len(tokens) - _LENGTH, _LENGTH)]

    unseen: dict[str, dict[str, Tensor]] = {name: {} for name in _MATRICES}
    for kind, passages in texts.domains(args.prose).items():
        found: list[tuple[str, Tensor]] = []
        feed(model, [cut(passage[:10_000])[0] for passage in passages], lambda *seen, to=found: to.append(seen))
        for name in _MATRICES:
            unseen[name][kind] = torch.cat([inputs for own, inputs in found if own == name])

    code = "\n".join(passage["text"] for passage in itertools.islice(builtin.read("code", "train", 4000), 0, 2000, 5))
    sources = [cut(text) for text in (args.text.read_text(), code)]
    shuffled = [[own[i] for i in torch.randperm(len(own), generator=torch.manual_seed(0))] for own in sources]
    windows = [window for pair in zip(*shuffled, strict=False) for window in pair]
    if max(args.windows) > len(windows):
        parser.error(f"the texts have only {len(windows)} windows")
    weights = {name: model.layers[-1].get_submodule(name).weight[None, :_ROWS] for name in _MATRICES}
    moments = {name: Moments.empty(1, own.shape[2], own.device) for name, own in weights.items()}
    for start, stop in itertools.pairwise([0, *sorted(args.windows)]):
        feed(model, windows[start:stop], lambda name, inputs: moments[name].add(inputs))
        for name, own in weights.items():
            figures = ratios(own, moments[name], GGUF_GRIDS[args.type], unseen[name])
            cells = ", ".join(f"{kind} {ratio:.3f}" for kind, ratio in figures.items())
            place = f"{name}, {own.shape[2]} columns, {stop * _LENGTH} tokens"
            print(f"{place}: {cells}, mean {geometric_mean(figures.values()):.3f}", flush=True)


if __name__ == "__main__":
    main()
