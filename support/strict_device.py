"""This module gives torch an accelerator named "strict", which computes on the CPU and is as fussy as CUDA.

    with strict_device.attached() as usage:  # `usual_device()` now returns "strict".
        ...
    usage.launches, usage.syncs, usage.flops, usage.peak_bytes

It is a backend of torch's own dispatcher, so its tensors are plain tensors, and composite operations and autograd
reach it as they reach CUDA. It refuses mixed devices, `.numpy()`, a generator of the wrong device, products of
integers, and more memory than it was given. It cannot show CUDA's rounding, its races, or its speed.
"""

import ctypes
import math
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "strict"
WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in would hide the GPU from later tests")

_CPU = torch._C.DispatchKey.CPU
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_ALSO_KERNELS = ("aten::copy_", "aten::convolution", "aten::convolution_backward")  # These choose by device inside.
_ALLOCATIONS = {"empty", "empty_strided"}
_INDEXING = {"index", "index_put", "_index_put_impl"}  # Their indices may be on the CPU.
_LOOKUPS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_add", "index_put", "_index_put_impl", "scatter", "scatter_add"}
_OVERWRITING = {"copy", "fill", "zero", *_SCATTERS}
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
# The host waits for these, because it needs a value, or the size of the result.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
_WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"}
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class Usage:
    """This is what the device has done. An operation counts as one launch, though CUDA needs several for some."""

    capacity_bytes: int
    kernels: Counter = field(default_factory=Counter)  # These are the launches by operation.
    waits: Counter = field(default_factory=Counter)  # These are the host syncs by "file:line operation".
    products: Counter = field(default_factory=Counter)  # These are the FLOPs of matrix products by dtype.
    touched_bytes: int = 0  # The kernels have read and written this much of the device's memory.
    moved_bytes: int = 0  # This much was copied between the host and the device.
    held_bytes: int = 0
    peak_bytes: int = 0

    launches = property(lambda self: self.kernels.total())
    syncs = property(lambda self: self.waits.total())
    flops = property(lambda self: self.products.total())

    def reset(self):
        """Start to count again, so that what was done to set up a measurement is left out."""
        for counter in (self.kernels, self.waits, self.products):
            counter.clear()
        self.peak_bytes, self.touched_bytes, self.moved_bytes = self.held_bytes, 0, 0


_usages = []


@contextmanager
def attached(memory_bytes=80 * 10**9):
    """Make the device available, and yield its `Usage`."""
    _install()
    _usages.append(Usage(memory_bytes))
    try:
        with mock.patch.object(torch, "Generator", _Generator), torch.autograd.set_multithreading_enabled(False):
            yield _usages[-1]
    finally:
        _usages.pop()


class _Generator(torch.Generator):
    """A backend in Python cannot have generators, so this is one of the CPU that notes which device it is for."""

    for_device = weakref.WeakValueDictionary()

    def __new__(cls, device="cpu"):
        strict = torch.device(device).type == NAME
        generator = super().__new__(cls, "cpu" if strict else device)
        if strict:
            cls.for_device[generator._cdata] = generator
        return generator


@cache
def _install():
    """Register the backend, which torch cannot undo. It is available only while it is attached."""
    module = SimpleNamespace(
        is_available=lambda: bool(_usages),
        is_initialized=lambda: True,
        is_bf16_supported=lambda including_emulation: True,
        device_count=lambda: int(bool(_usages)),
        current_device=lambda: 0,
        manual_seed_all=lambda _seed: None,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        mem_get_info=lambda _index=None: (_usage().capacity_bytes - _usage().held_bytes, _usage().capacity_bytes),
        empty_cache=lambda: None,
        synchronize=lambda _index=None: _wait("synchronize"),
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if name in _ALSO_KERNELS or (name.startswith("aten::") and has("CPU") and not has("CompositeImplicitAutograd")):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if operation.is_view or packet in ("set_", "is_set_to"):  # These touch no values.
                kernel = partial(operation._op_dk, _CPU)
            else:
                kernel = _resize if packet == "resize_" else partial(_run, operation, packet.removesuffix("_"))
            library.impl(operation, kernel, "PrivateUse1")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    torch.serialization.register_package(0, lambda _storage: None, _restored)
    return library  # The kernels last as long as it does.


def _restored(storage, location):
    """Give `torch.load` a storage on the device, which has no allocator of its own."""
    if location.startswith(NAME):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(NAME).untyped_storage()


def _usage():
    if not _usages:
        raise RuntimeError("the strict device is used outside `attached`")
    return _usages[-1]


def _relabelled(tensor, device_type):
    """Return a tensor of another device that shares this one's memory. DLPack states the device after the address."""
    capsule = torch._C._to_dlpack(tensor)
    place = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))
    place[:] = device_type, 0
    return torch._C._from_dlpack(capsule)


def _each(function, value):
    return type(value)([*map(function, value)]) if isinstance(value, tuple | list) else function(value)


def _to_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    usage, tensor = _usage(), _relabelled(value, _DLPACK_EXTENSION)
    size_bytes = (storage := tensor.untyped_storage()).nbytes()
    if usage.held_bytes + size_bytes > usage.capacity_bytes:
        raise torch.OutOfMemoryError(f"{NAME} is out of memory: {usage.held_bytes} bytes are held, {size_bytes} asked")
    _hold(usage, size_bytes)
    weakref.finalize(storage, _hold, usage, -size_bytes).atexit = False
    return tensor


def _hold(usage, size_bytes):
    usage.held_bytes += size_bytes
    usage.peak_bytes = max(usage.peak_bytes, usage.held_bytes)


def _resize(tensor, size, memory_format=None):
    if math.prod(size) > tensor.numel():
        return tensor.set_(tensor.new_empty(size))
    return tensor.set_(tensor.untyped_storage(), tensor.storage_offset(), size)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Attend in one fused kernel as CUDA does, where torch would give an unknown device the score of every pair."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -math.inf)
    scale, width = scale or query.shape[-1] ** -0.5, value.shape[-1]
    if width < query.shape[-1]:
        value = torch.nn.functional.pad(value, (0, query.shape[-1] - width))
    return _FLASH(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0][..., :width]


def _run(operation, name, *arguments, **keywords):
    """Check and count one operation, and run it on the CPU's view of the same memory."""
    originals = {}

    def on_host(argument, value):
        if isinstance(value, torch._C.Generator) and value._cdata not in _Generator.for_device:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu', in {name}")
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            if str(argument.type) == "Tensor" and not torch._C._should_allow_numbers_as_tensors(name):
                return torch.tensor(value, dtype=torch.result_type(*arguments[:2]))  # torch has unwrapped a number.
            return value
        if name in _INDEXING and argument.name == "indices":
            if value.is_cpu or value.dtype == torch.bool:
                _wait(f"{name} with {'indices on the host' if value.is_cpu else 'a mask'}")
        elif value.is_cpu and name != "copy" and (value.dim() or argument.is_write):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but `{argument.name}` of {name} is on the cpu and "
                f"others are on {NAME}:0"
            )
        if value.is_cpu:
            return value
        empty = not value.numel()  # The operation may have to resize it.
        view = torch.empty(value.shape, dtype=value.dtype) if empty else _relabelled(value, _DLPACK_CPU)
        originals[id(view)] = value, view
        return view

    def returned(value):
        if id(value) not in originals:
            return _to_device(value)
        original, view = originals[id(value)]
        if original.shape != view.shape:
            original.set_(_to_device(view))
        return original

    schema = {argument.name: argument for argument in operation._schema.arguments}
    given = [_each(partial(on_host, one), value) for one, value in zip(schema.values(), arguments, strict=False)]
    named = {key: _each(partial(on_host, schema[key]), value) for key, value in keywords.items()}
    _count(name, arguments, keywords)
    if name == "histc":  # Only CUDA's takes integers.
        return _to_device(operation(given[0].float(), *given[1:]).to(given[0].dtype))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        found = operation(*given, **named)
    if name not in _ALLOCATIONS:
        _count_bytes(name, [*given, *named.values()], found)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _each(returned, found)


def _count_bytes(name, given, found):
    """Count each operand and result once, as a kernel would without a cache. A lookup reads only what it returns."""

    def size_bytes(values):
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
        return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    read = found if name in _LOOKUPS else given[1:] if name in _OVERWRITING else given
    _usage().touched_bytes += size_bytes(read) + size_bytes(given[1:] if name in _SCATTERS else found)


def _count(name, arguments, keywords):
    usage = _usage()
    if name == "copy" and arguments[0].is_cpu != arguments[1].is_cpu:
        usage.moved_bytes += arguments[1].nbytes
        if not any(arguments[2:]):  # This is `non_blocking`.
            _wait("copy to the host" if arguments[0].is_cpu else "copy from the host")
    elif name in _WAITING and keywords.get("output_size") is None:
        _wait(name)
    if name not in _ALLOCATIONS and name != "_local_scalar_dense":
        usage.kernels[name] += 1
    if name in _PRODUCTS:
        left, right = arguments[_PRODUCTS[name] :][:2]
        if not left.is_floating_point():
            raise NotImplementedError(f"{name} is not implemented for {left.dtype} on CUDA")
        usage.products[left.dtype] += 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
    elif name.startswith(_FLASH.__name__):
        query, key = arguments[(backward := name.endswith("backward")) :][:2]
        usage.products[query.dtype] += (10 if backward else 4) * query.numel() * key.shape[-2]


def _wait(reason):
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "support"):
        frame = frame.f_back
    _usage().waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {reason}"] += 1
