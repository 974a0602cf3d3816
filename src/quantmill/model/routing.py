"""A router gives each token a few experts, and a weight by which each one's output is multiplied."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

# For each parameter of experts, this has the weights of each expert's tokens, in the order in which it takes them.
Routing = Mapping[str, tuple[Tensor, ...]]


def takes_turns(module: nn.Module) -> bool:
    """Say whether a module has experts with transformers' common interface, which run one after another."""
    return hasattr(module, "is_transposed")


@contextmanager
def watched(model: nn.Module) -> Iterator[Routing]:
    """Yield the routing of the batch that is running, for the experts that take turns."""
    routing: dict[str, tuple[Tensor, ...]] = {}

    def note(path: str, experts: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        _, chosen, weights = (*arguments, *keywords.values())[:3]
        # An expert takes first the tokens that chose it first.
        places = chosen.T.flatten()
        counts = places.bincount(minlength=len(experts.get_parameter("down_proj"))).tolist()
        own = weights.detach().T.flatten()[places.argsort(stable=True)].split(counts)
        routing.update({name: own for name, _ in experts.named_parameters(path)})

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if takes_turns(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(note, path), with_kwargs=True))
        yield routing
