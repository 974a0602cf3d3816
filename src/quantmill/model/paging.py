"""The experts of a block that exceeds a device stay on the host, and each is fetched while something computes with it.

They stay in the checkpoint's 16 bits, so on a CPU too they take a third of the usual memory.
"""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten


class Paged(Tensor):
    """This tensor looks like one of a device, and has its values on the host.

    Its views and selections stay there, and so do changes in place, which are rounded to the host's type. Any other
    operation gets a copy on the device. Autograd keeps only the `Paged`, so the way back fetches each expert again.
    """

    host: Tensor

    def __new__(cls, host: Tensor, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        place = torch.empty(0, device=device).device  # A tensor's device has an index.
        paged: Self = Tensor._make_wrapper_subclass(cls, host.shape, host.stride(), dtype=dtype, device=place)
        paged.host = host
        return paged

    def data_ptr(self) -> int:
        """Return the address on the host, by which hooks know an expert's matrix."""
        return self.host.data_ptr()

    def fetch(self) -> Tensor:
        return self.host.to(self.device).to(self.dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, Paged):
            if func is _aten._to_copy.default and kwargs.keys() == {"dtype"}:
                return Paged(first.host, first.device, kwargs["dtype"])
            if func._schema.is_mutable:
                func(*first._on_host(args), **kwargs)
                return first
            if (func.is_view and func is not _aten.view.dtype) or func is _aten.index.Tensor:
                found = func(*first._on_host(args), **kwargs)
                return tree_map_only(Tensor, lambda host: Paged(host, first.device, first.dtype), found)
            if func is _aten.linalg_vector_norm.default and first.dim() == 3 and args[2:] in (([1],), ([2],)):
                matrices = (Paged(host, first.device).fetch() for host in first.host)
                return torch.stack([func(matrix, args[1], [args[2][0] - 1]) for matrix in matrices])
        args, kwargs = tree_map_only(Paged, Paged.fetch, (args, kwargs))
        return func(*args, **kwargs)

    def _on_host(self, arguments: Any) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Paged):
                return tensor.host
            return tensor.to("cpu", self.host.dtype if tensor.is_floating_point() else tensor.dtype)

        return tree_map_only(Tensor, moved, arguments)
