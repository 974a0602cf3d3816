"""Task scores on llama.cpp against lm-eval's `hf` model, and batches against one request at a time.

python -m benchmarks.tasks MODEL GGUF --engine DIR --data DIR [--limit N] [--cache-type TYPE]
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.models.huggingface import HFLM

from quantmill.config.accuracy import Task
from quantmill.evaluate.likelihood import Likelihood, LikelihoodRequest, score
from quantmill.evaluate.tasks import data, index, task_loader, task_scores
from quantmill.evaluate.tasks.model import RuntimeLM
from quantmill.evaluate.tasks.standalone import Standalone
from quantmill.runtimes.runtime import CacheSize

FILES = {"arc_easy": "arc-easy-test", "hellaswag": "hellaswag-val", "lambada_openai": "lambada-openai-test"}


class OneAtATime(Standalone):
    """The model is loaded once, with room for one request, and gives logits only where they are scored."""

    def _score(self, pairs: Sequence[Any], _keep: object) -> list[Likelihood]:
        requests = [LikelihoodRequest(context + rest, len(rest)) for context, rest in pairs]
        room = CacheSize(max(len(request.tokens) for request in requests), 1)
        with self._open(room) as runtime:
            return [found for request in requests for _, found in score(runtime, [request], room)]


def taken(loaded: task_loader.LoadedTask, lm: RuntimeLM) -> tuple[float, list[Any], list[Any], float]:
    """The score, every log-likelihood, each item's answers, and the seconds."""
    start = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        result, items = task_scores.run(loaded, lm)
    seconds, answers = time.perf_counter() - start, []
    documents = {name: task.eval_docs for name, task in loaded.tasks.items()}  # each reading processes them all
    for item in items:
        values, task = np.array([value for value, _ in item.responses]), loaded.tasks[item.task]
        if len(values) == 1:
            answers.append(item.responses[0][1])
        else:  # the choice for `acc`, and the one for `acc_norm`
            lengths = [len(choice) for choice in task.doc_to_choice(documents[item.task][item.index])]
            answers.append((values.argmax(), (values / lengths).argmax()))
    return result.score, [value for item in items for value, _ in item.responses], answers, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--engine")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--cache-type", default="f16")
    args = parser.parse_args()
    ours, single = (
        kind(args.gguf, engine=args.engine, cache_type=args.cache_type) for kind in (Standalone, OneAtATime)
    )
    theirs = HFLM(args.model, device="cpu", dtype="float32", batch_size=8)
    for name, stem in FILES.items():
        task = Task(name=name, limit=args.limit, data={"test": str(next(args.data.glob(f"{stem}.*")))})
        definition = index.define(task)
        with tempfile.TemporaryDirectory() as folder:
            loaded = task_loader.load(task, definition, data.fetching(task, definition, {}, Path(folder)))
            expected, their_values, their_answers, _ = taken(loaded, theirs)
            found, values, answers, seconds = taken(loaded, ours)
            alone = taken(loaded, single)[3]
        gaps = np.abs(np.subtract(values, their_values))
        same = np.mean([a == b for a, b in zip(answers, their_answers, strict=True)])
        print(
            f"{name}: score {found:.4f}, hf {expected:.4f}; same answer {same:.2%}; log-likelihood gap: "
            f"mean {gaps.mean():.4f}, largest {gaps.max():.4f}; {seconds:.1f} s, {alone / seconds:.2f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
