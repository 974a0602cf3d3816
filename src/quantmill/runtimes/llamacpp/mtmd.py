"""The worker process answers these requests about images, with libmtmd and the model that it has loaded."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantmill.runtimes.llamacpp.c_headers import Functions, Headers


class Mtmd:
    c: Any
    model: int
    context: int
    projector: int | None = None

    def load_projector(self, library: str, headers: list[str], path: str, marker: str, threads: int) -> None:
        if self.projector:
            self.mtmd.mtmd_free(self.projector)
        self.mtmd_headers = Headers(map(Path, headers))
        self.mtmd: Any = Functions(library, self.mtmd_headers)
        params = self.mtmd.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads, params.media_marker = False, False, threads, marker.encode()
        self.projector = self.mtmd.mtmd_init_from_file(path.encode(), self.model, params)
        if not self.projector:
            raise RuntimeError("cannot load the projector")

    def encode_image(self, prompt: str, add_special: bool, pixels: bytes, height: int, width: int) -> bytes:
        """Return the float32 embeddings of all the image's tiles."""
        embeddings = b""
        for chunk, size_bytes in self._chunks(prompt, add_special, pixels, height, width):
            if size_bytes:
                if self.mtmd.mtmd_encode_chunk(self.projector, chunk):
                    raise RuntimeError("cannot encode the image")
                embeddings += ctypes.string_at(self.mtmd.mtmd_get_output_embd(self.projector), size_bytes)
        return embeddings

    def prompt_tokens(self, prompt: str, add_special: bool, pixels: bytes, height: int, width: int) -> list[int]:
        """Return the tokens of a prompt with an image. The id -1 - N stands for the image's Nth embedding."""
        tokens, seen, count = list[int](), 0, ctypes.c_size_t()
        for chunk, size_bytes in self._chunks(prompt, add_special, pixels, height, width):
            if size_bytes:
                start, seen = seen, seen + self.mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                tokens += range(-1 - start, -1 - seen, -1)
            elif address := self.mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count)):
                tokens += (ctypes.c_int32 * count.value).from_address(address)
        return tokens

    def read_image(
        self, prompt: str, add_special: bool, pixels: bytes, height: int, width: int, embeddings: bytes, batch: int
    ) -> int:
        """Put a prompt with an encoded image in sequence 0. Return the next position, which need not count tokens."""
        position, decode = ctypes.c_int32(0), self.mtmd.mtmd_helper_decode_image_chunk
        for chunk, size_bytes in self._chunks(prompt, add_special, pixels, height, width):
            common, place, end = (
                (self.projector, self.context, chunk),
                (position.value, 0, batch),
                ctypes.byref(position),
            )
            if size_bytes > len(embeddings):
                raise RuntimeError("cuts the image into other tiles than it was encoded in")
            if size_bytes:  # Newer versions also take a callback.
                status = decode(*common, embeddings, *place, end, *[None] * (len(decode.argtypes) - 8))
                embeddings = embeddings[size_bytes:]
            else:
                status = self.mtmd.mtmd_helper_eval_chunk_single(*common, *place, False, end)
            if status:
                raise RuntimeError(f"cannot evaluate the image (status {status})")
        return position.value

    def _chunks(
        self, prompt: str, add_special: bool, pixels: bytes, height: int, width: int
    ) -> Iterator[tuple[int, int]]:
        """Yield the prompt's runs of text and the image's tiles, each with the bytes of its embeddings or with 0."""
        mtmd, data = self.mtmd, prompt.encode()
        text = self.mtmd_headers.struct("mtmd_input_text")(text=data, add_special=add_special, parse_special=True)
        text.text_len = len(data)  # Only newer versions have this field.
        bitmap, chunks = ctypes.c_void_p(mtmd.mtmd_bitmap_init(width, height, pixels)), mtmd.mtmd_input_chunks_init()
        try:
            if mtmd.mtmd_tokenize(self.projector, chunks, ctypes.byref(text), ctypes.byref(bitmap), 1):
                raise RuntimeError("cannot prepare the image")
            token_bytes = 4 * self.c.llama_model_n_embd_inp(self.model)
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                chunk = mtmd.mtmd_input_chunks_get(chunks, index)
                kind = mtmd.mtmd_input_chunk_get_type(chunk)
                is_image = kind == self.mtmd_headers.constant("MTMD_INPUT_CHUNK_TYPE_IMAGE")
                yield chunk, is_image * token_bytes * mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)
