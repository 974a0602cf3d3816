"""ggml's own encoder and decoder, against which the tests hold quantmill's grids."""

import ctypes

import numpy as np
import torch


class Ggml:
    def __init__(self, engine):
        self._c = ctypes.CDLL(str(next(engine.layout.library.parent.glob("libggml-base.so*"))))
        self._types = engine.tensor_types
        self._c.ggml_free(ctypes.c_void_p(self._started()))

    def _started(self):
        """Return a first context, which fills ggml's table of half-precision values."""

        class Parameters(ctypes.Structure):
            _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))

        self._c.ggml_init.restype = ctypes.c_void_p
        return self._c.ggml_init(Parameters(0, None, True))

    def encode(self, kind, weights, importance):
        """Quantize a matrix [1, rows, columns], given the importance of its columns."""
        _, rows, columns = weights.shape
        number, block, block_bytes = self._types[kind]
        packed = torch.empty(1, rows, columns // block * block_bytes, dtype=torch.uint8)
        sizes = map(ctypes.c_int64, (0, rows, columns))
        self._c.ggml_quantize_chunk(number, _address(weights), _address(packed), *sizes, _address(importance))
        return packed

    def decode(self, kind, packed):
        """Return the values that the engine computes with, for packed rows [matrices, rows, bytes]."""
        _, block, block_bytes = self._types[kind]
        packed = torch.from_numpy(np.ascontiguousarray(packed.cpu().numpy()))
        values = torch.empty(*packed.shape[:2], packed.shape[2] // block_bytes * block)
        function = getattr(self._c, "dequantize_row_" + kind.lower().replace("_k", "_K"))
        function(_address(packed), _address(values), ctypes.c_int64(values.numel()))
        return values


def _address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())
