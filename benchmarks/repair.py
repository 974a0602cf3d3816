"""Give the tensors that auto-round made of granite-4.0-350m the header of the reference, so that llama.cpp loads them.

python -m benchmarks.repair RIVAL.gguf REFERENCE.gguf OUTPUT.gguf

Its converter takes the attention layers for Mamba layers, as transformers 5 names their kind anew. So the header is
wrong, and the rows of queries and keys lack llama.cpp's order. No value changes here.
"""

import argparse
from pathlib import Path

import numpy as np

from quantmill.resources.sizing import Sizer
from quantmill.runtimes.llamacpp import tables
from quantmill.runtimes.llamacpp.library import open_library


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("rival", "reference", "output"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    with open_library(Sizer().engine.layout) as library:
        theirs = {tensor.name: tensor for tensor in tables.tensors(library, arguments.rival)}
        outline, _ = tables.outline(library, arguments.reference)
        kinds = {name: tensor.kind for name, tensor in theirs.items()}
        placed = tables.start_file(library, arguments.reference, arguments.output, kinds)
    head = outline.number("embedding_length") // outline.number("attention.head_count")
    with arguments.output.open("r+b") as file:
        for tensor in placed:
            data = np.frombuffer(theirs[tensor.name].read_bytes(0, tensor.rows), np.uint8)
            if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
                data = data.reshape(-1, 2, head // 2, tensor.row_bytes).swapaxes(1, 2)
            file.seek(tensor.offset)
            file.write(data.tobytes())


if __name__ == "__main__":
    main()
