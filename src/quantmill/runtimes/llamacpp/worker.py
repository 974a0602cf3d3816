"""This module runs libllama in a process of its own.

An engine brings its own C++ and OpenMP runtimes, which clash with those that numpy and torch load, and it aborts on
bad input. So this module imports neither, and `library.Library` talks to it over a socket.
"""

import copy
import ctypes
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp.blas import ActivationRounder
from quantmill.runtimes.llamacpp.c_headers import Functions, Headers
from quantmill.runtimes.llamacpp.mtmd import Mtmd

_TRIAL_BYTES = 2**20


def _array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


class Llama(Mtmd):
    """Each method is a request. Only plain values cross the socket."""

    def start(self, library: str, headers: list[str], backends: str) -> None:
        self.library, self.headers = library, Headers(map(Path, headers))
        self.c = Functions(library, self.headers)
        if not self.c.ggml_backend_reg_count():
            self.c.ggml_backend_load_all_from_path(backends.encode())
        self.c.llama_backend_init()
        self.devices = [self.c.ggml_backend_dev_get(index) for index in range(self.c.ggml_backend_dev_count())]

        # Headers from another build would shift these fields, which lie on both sides of the ones that come and go.
        context, model = self.c.llama_context_default_params(), self.c.llama_model_default_params()
        half = self.headers.constant("GGML_TYPE_F16")
        if not (
            0 < context.n_ubatch <= context.n_batch
            and context.n_threads == context.n_threads_batch > 0
            and context.flash_attn_type == self.headers.constant("LLAMA_FLASH_ATTN_TYPE_AUTO")
            and context.type_k == context.type_v == half
            and (context.embeddings, context.offload_kqv) == (False, True)
            and (model.vocab_only, model.check_tensors, model.use_extra_bufts) == (False, False, True)
        ):
            raise QuantmillError(
                f"engine: {headers[0]} does not describe {library}; rebuild llama.cpp so that the two match"
            )

    def system_info(self) -> str:
        return str(self.c.llama_print_system_info().decode())

    def tensor_types(self) -> dict[str, tuple[int, int, int]]:
        """Return each tensor type's number in ggml, and the weights and the bytes in one of its blocks."""
        found = {}
        for number in range(self.headers.constant("GGML_TYPE_COUNT")):
            if block := self.c.ggml_blck_size(number):  # A type that ggml has dropped keeps its number.
                found[self.c.ggml_type_name(number).decode().upper()] = number, block, self.c.ggml_type_size(number)
        return found

    def gpus(self) -> list[tuple[str, str]]:
        """Return the backend and the name of each GPU."""
        return [
            (
                self.c.ggml_backend_reg_name(self.c.ggml_backend_dev_backend_reg(device)).decode(),
                self.c.ggml_backend_dev_description(device).decode(),
            )
            for device in self._gpu_devices()
        ]

    def _gpu_devices(self) -> list[int]:
        hosts = [self.headers.constant(f"GGML_BACKEND_DEVICE_TYPE_{kind}") for kind in ("CPU", "ACCEL")]
        return [device for device in self.devices if self.c.ggml_backend_dev_type(device) not in hosts]

    def compute(self, host: bool = False) -> list[float]:
        """Double 21 on each GPU, or on the CPU. A driver may list a card on which the build's kernels cannot run."""
        results = []
        for device in [self.c.ggml_backend_dev_by_name(b"CPU")] if host else self._gpu_devices():
            backend = self.c.ggml_backend_dev_init(device, None)
            buffer = backend and self.c.ggml_backend_alloc_buffer(backend, _TRIAL_BYTES)
            if not buffer:
                raise RuntimeError(f"cannot use the memory of {self.c.ggml_backend_dev_name(device).decode()}")
            arena = self.c.ggml_init(self.headers.struct("ggml_init_params")(mem_size=_TRIAL_BYTES, no_alloc=True))
            tensor = self.c.ggml_new_tensor_1d(arena, self.headers.constant("GGML_TYPE_F32"), 1)
            doubled, graph = self.c.ggml_scale(arena, tensor, 2.0), self.c.ggml_new_graph(arena)
            start, value = self.c.ggml_backend_buffer_get_base(buffer), ctypes.c_float(21.0)
            self.c.ggml_backend_tensor_alloc(buffer, tensor, start)
            self.c.ggml_backend_tensor_alloc(buffer, doubled, start + _TRIAL_BYTES // 2)
            self.c.ggml_build_forward_expand(graph, doubled)
            self.c.ggml_backend_tensor_set(tensor, ctypes.byref(value), 0, 4)
            self.c.ggml_backend_graph_compute(backend, graph)
            self.c.ggml_backend_tensor_get(doubled, ctypes.byref(value), 0, 4)
            results.append(value.value)
        return results

    def blas(self) -> int | None:
        """Return the BLAS device, if large batches go to it. A GPU would take them instead."""
        return None if self.gpus() else self.c.ggml_backend_dev_by_name(b"BLAS")

    def load(
        self, path: str, gpu_layers: int, split: list[float], overrides: list[tuple[str, str]], check: bool
    ) -> int:
        """Load a model and return the size of its vocabulary."""
        params = self.c.llama_model_default_params()
        params.n_gpu_layers, params.check_tensors = gpu_layers, check
        self.is_check = check
        # The model keeps pointers into these arrays.
        self.no_devices = _array(ctypes.c_void_p, [None])
        self.split = (ctypes.c_float * self.c.llama_max_devices())(*split)
        buffer_types = [self.c.ggml_backend_dev_buffer_type(device) for device in self.devices]
        by_name = {self.c.ggml_backend_buft_name(kind).decode(): kind for kind in reversed(buffer_types)}
        by_name["CPU"] = self.c.ggml_backend_cpu_buffer_type()
        self.overrides = _array(
            self.headers.struct("llama_model_tensor_buft_override"),
            [*((pattern.encode(), by_name[name]) for pattern, name in overrides), (None, None)],
        )
        params.tensor_buft_overrides = ctypes.addressof(self.overrides)
        if split:
            params.tensor_split = ctypes.addressof(self.split)
        if check:
            # A check runs on the CPU, from the mapped file: repacking would copy it all into memory.
            params.devices, params.use_extra_bufts = ctypes.addressof(self.no_devices), False
        return self._load(path, params)

    def load_vocabulary(self, path: str) -> int:
        params = self.c.llama_model_default_params()
        params.vocab_only = True
        return self._load(path, params)

    def _load(self, path: str, params: Any) -> int:
        self.model = self.c.llama_model_load_from_file(path.encode(), params)
        if not self.model:
            raise RuntimeError("cannot load the file")
        self.vocab = self.c.llama_model_get_vocab(self.model)
        self.vocab_size = int(self.c.llama_vocab_n_tokens(self.vocab))
        return self.vocab_size

    def describe(self) -> tuple[int | None, int | None, int, str | None]:
        """Return the loaded model's BOS and EOS tokens, context length and chat template."""
        bos, eos = self.c.llama_vocab_bos(self.vocab), self.c.llama_vocab_eos(self.vocab)
        context = self._metadata(f"{self._metadata('general.architecture')}.context_length")
        template = self.c.llama_model_chat_template(self.model, None)
        return None if bos < 0 else bos, None if eos < 0 else eos, int(context or 0), template and template.decode()

    def named_template(self, name: str) -> str | None:
        """Return the loaded model's chat template of this name, if it has one."""
        template = self.c.llama_model_chat_template(self.model, name.encode())
        return template.decode() if template else None

    def _metadata(self, key: str) -> str:
        value = ctypes.create_string_buffer(256)
        self.c.llama_model_meta_val_str(self.model, key.encode(), value, len(value))
        return value.value.decode()

    def open_context(
        self, tokens: int, batch: int, sequences: int, shared: bool, threads: int, cache: str, attention: str
    ) -> None:
        params = self.c.llama_context_default_params()
        params.n_ctx, params.n_seq_max = tokens, sequences
        params.kv_unified = params.swa_full = shared  # A fork may need tokens that have left a sliding window.
        params.n_batch = params.n_ubatch = batch
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = self.headers.constant(f"GGML_TYPE_{cache}")
        params.flash_attn_type = self.headers.constant(f"LLAMA_FLASH_ATTN_TYPE_{attention}")
        blas = self.blas()
        if blas and not self.is_check:
            self.rounder = ActivationRounder(self.library, self.c, self.headers, blas)
            params.cb_eval = ctypes.cast(self.rounder.callback, ctypes.c_void_p)
        self.context = self.c.llama_init_from_model(self.model, params)
        if not self.context:
            raise RuntimeError(f"cannot allocate a context of {tokens} tokens")
        self.batch = self.c.llama_batch_ext_init(self.context) if self.headers.declares("llama_process") else None

    def tokenize(self, text: str, add_special: bool, parse_special: bool = True) -> list[int]:
        data = text.encode()
        tokens = (ctypes.c_int32 * (len(data) + 8))()
        count = self.c.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), add_special, parse_special)
        return list(tokens[:count])

    def detokenize(self, tokens: list[int], special: bool) -> str:
        text, piece = b"", ctypes.create_string_buffer(4096)
        for token in tokens:
            size = self.c.llama_token_to_piece(self.vocab, token, piece, len(piece), 0, special)
            text += piece.raw[: max(size, 0)]
        return text.decode(errors="replace")

    def controls(self) -> tuple[list[int], int]:
        """Return the control tokens and the size of the vocabulary."""
        size = self.c.llama_vocab_n_tokens(self.vocab)
        return [token for token in range(size) if self.c.llama_vocab_is_control(self.vocab, token)], size

    def appends_eos(self) -> bool:
        return bool(self.c.llama_vocab_get_add_eos(self.vocab))

    def ends_generation(self) -> list[int]:
        return [token for token in range(self.vocab_size) if self.c.llama_vocab_is_eog(self.vocab, token)]

    def reset(self) -> None:
        self.c.llama_memory_clear(self.c.llama_get_memory(self.context), True)

    def fork(self, source: int, target: int) -> None:
        self.c.llama_memory_seq_cp(self.c.llama_get_memory(self.context), source, target, -1, -1)

    def drop(self, sequence: int) -> None:
        self.c.llama_memory_seq_rm(self.c.llama_get_memory(self.context), sequence, -1, -1)

    def decode(
        self, tokens: Sequence[int], positions: Sequence[int], sequences: Sequence[int], wanted: Sequence[bool]
    ) -> None:
        evaluate = self._process if self.batch else self._decode
        if status := evaluate(tokens, positions, sequences, wanted):
            raise RuntimeError(f"cannot evaluate the model (status {status})")

    def _process(
        self, tokens: Sequence[int], positions: Sequence[int], sequences: Sequence[int], wanted: Sequence[bool]
    ) -> int:
        self.c.llama_batch_ext_clear(self.batch)
        for token, position, sequence, output in zip(tokens, positions, sequences, wanted, strict=True):
            index = self.c.llama_batch_ext_add_token(self.batch, sequence, token)
            if index < 0:
                raise RuntimeError(f"cannot add token {token} of sequence {sequence} to a batch (status {index})")
            self.c.llama_batch_ext_set_pos(self.batch, index, ctypes.byref(ctypes.c_int32(position)))
            self.c.llama_batch_ext_set_output_logits(self.batch, index, output)
        return int(self.c.llama_process(self.context, self.process_type, self.batch))

    @cached_property
    def process_type(self) -> int:
        return self.headers.constant("LLAMA_PROCESS_TYPE_DECODE")

    def _decode(
        self, tokens: Sequence[int], positions: Sequence[int], sequences: Sequence[int], wanted: Sequence[bool]
    ) -> int:
        """Evaluate a batch on an engine that is older than `llama_process`, as the packaged one is."""
        count, ids = len(tokens), _array(ctypes.c_int32, sequences)
        arrays = {
            "token": _array(ctypes.c_int32, tokens),
            "pos": _array(ctypes.c_int32, positions),
            "n_seq_id": _array(ctypes.c_int32, [1] * count),
            "seq_id": _array(ctypes.c_void_p, [ctypes.addressof(ids) + 4 * index for index in range(count)]),
            "logits": _array(ctypes.c_int8, wanted),
        }
        pointers = {field: ctypes.addressof(array) for field, array in arrays.items()}
        return int(self.c.llama_decode(self.context, self.headers.struct("llama_batch")(n_tokens=count, **pointers)))

    def logits(self, indices: Sequence[int]) -> list[memoryview]:
        """Return the logits of the tokens at these indices of the last batch."""
        row = ctypes.c_char * (4 * self.vocab_size)
        return [memoryview(row.from_address(self.c.llama_get_logits_ith(self.context, index))) for index in indices]


def serve(channel: socket.socket, first: Llama, *, own: bool) -> None:
    """Answer requests until the other side hangs up. Logits follow their reply as raw bytes.

    With `own`, it shares the model that the `first` channel has loaded by then, and opens a context of its own.
    """
    with channel.makefile("rb") as requests:
        llama = copy.copy(first) if own and requests.peek(1) else first
        while requests.peek(1):
            method, arguments = pickle.load(requests)
            reply: Any
            rows: list[memoryview] = []
            try:
                reply = getattr(llama, method)(*arguments)
                if method == "logits":
                    reply, rows = None, reply
            except (QuantmillError, RuntimeError) as error:
                reply = error
            channel.sendall(pickle.dumps(reply))
            for row in rows:
                channel.sendall(row)


def _die(failure: Any) -> None:
    """End the process when a thread fails, because the caller would otherwise wait for its reply forever."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    threading.excepthook, loader = _die, Llama()
    main, *others = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    for other in others:
        threading.Thread(target=serve, args=(other, loader), kwargs={"own": True}, daemon=True).start()
    serve(main, loader, own=False)
