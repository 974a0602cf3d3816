"""Products that go through BLAS are given the rounded activations that llama.cpp's own kernels multiply with.

Those kernels round the activations to 8 bits wherever the weights are quantized. BLAS takes them as they are, which
flatters a file, but only in batches of 32 tokens or more: its answers are generated with the rounding. Turning BLAS
off would mend that too, and make a build without vector instructions many times slower.
"""

import ctypes
from typing import Any

from quantmill.runtimes.llamacpp.c_headers import Headers

_Observer = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_bool, ctypes.c_void_p)
_RowCodec = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_SUPER_BLOCK = 256  # Weights in blocks of this size meet Q8_K activations, and all others meet the values of Q8_0.


class ActivationRounder:
    """It observes the graph of one context. Set `callback` as its `cb_eval`, and keep the rounder alive with it."""

    def __init__(self, library: str, c: Any, headers: Headers, blas_device: int) -> None:
        self._device = blas_device
        # These are looked up now, as ctypes would swallow an error inside the callback.
        self._elements, self._block, self._is_quantized = c.ggml_nelements, c.ggml_blck_size, c.ggml_is_quantized
        self._is_host, self._supports = c.ggml_backend_buffer_is_host, c.ggml_backend_dev_supports_op
        self._tensor, self._product = headers.struct("ggml_tensor"), headers.constant("GGML_OP_MUL_MAT")
        exports = ctypes.CDLL(library)  # No installed header declares these functions.
        self._codecs = {
            kind: (_RowCodec((f"quantize_row_{kind}_ref", exports)), _RowCodec((f"dequantize_row_{kind}", exports)))
            for kind in ("q8_0", "q8_K")
        }
        self._packed = self._rounded = (ctypes.c_float * 0)()
        self._exact = 0  # While a product is computed, this is the address of its input, which other nodes may read.
        self.callback = _Observer(self._observe)

    def _observe(self, address: int, is_before: bool, _user_data: int) -> bool:
        """Swap a product's input before it is computed, and swap it back after. False skips the second call.

        A run of nodes for BLAS starts only once those before it are done, so the input is ready by the first call.
        """
        node = self._tensor.from_address(address)
        if node.op != self._product:
            return False
        weights, activations = (self._tensor.from_address(source) for source in node.src[:2])
        if not is_before:
            activations.data = self._exact
            return True
        if not self._goes_through_blas(address, weights):
            return False
        count = self._elements(node.src[1])
        if len(self._rounded) < count:
            self._packed, self._rounded = (ctypes.c_float * count)(), (ctypes.c_float * count)()
        pack, unpack = self._codecs["q8_K" if self._block(weights.type) == _SUPER_BLOCK else "q8_0"]
        pack(activations.data, self._packed, count)
        unpack(self._packed, self._rounded, count)
        self._exact, activations.data = activations.data, ctypes.addressof(self._rounded)
        return True

    def _goes_through_blas(self, product: int, weights: Any) -> bool:
        """Say whether BLAS multiplies with these weights, if they are quantized. It cannot read repacked ones."""
        return bool(
            self._is_quantized(weights.type) and self._is_host(weights.buffer) and self._supports(self._device, product)
        )
