"""The memory and disk of scoring one window with a vocabulary of 262,144, as the window grows to 32k tokens.

python -m benchmarks.vocabulary WORK_DIR

The model is random and narrow, so that the logits are nearly all that there is.
"""

import argparse
from pathlib import Path

import numpy as np

from quantmill.evaluate import scorer
from quantmill.runtimes.llamacpp.runtime import open_scorers
from support import tiny
from support.project import engine_for

VOCABULARY, LENGTHS = 262_144, (4096, 32768)


def high_water_bytes(pid: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda path: Path(path).absolute())
    work = parser.parse_args().work
    (work / "tokenizer").mkdir(parents=True)
    shape = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 32, "max_position_embeddings": max(LENGTHS)}
    source = tiny.model(
        work / "model", tiny.sentencepiece_tokenizer(work / "tokenizer"), vocab_size=VOCABULARY, **shape
    )
    model = tiny.convert(engine := engine_for(), source)
    for length in LENGTHS:
        window = np.random.default_rng(0).integers(VOCABULARY, size=(1, length)).tolist()
        with open_scorers(engine, model, length) as runtimes:
            scorer.score_reference(runtimes, scorer.whole(window), work / "scores", engine.threads)
            children = [
                pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()
            ]
            peak_bytes = sum(map(high_water_bytes, ["self", *children]))
        print(
            f"{length} tokens: {peak_bytes / 1e9:.2f} GB of memory and {(work / 'scores').stat().st_size / 1e6:.0f} MB "
            f"of disk; all the logits in 16 bits are {2 * length * VOCABULARY / 1e9:.1f} GB"
        )


if __name__ == "__main__":
    main()
