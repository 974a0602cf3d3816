"""This job times llama-server on each kind of text, first without a draft and then with it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from quantmill.corpus import prompts
from quantmill.errors import QuantmillError
from quantmill.jobs.costs import LIBRARY_BYTES, Cost, Workload
from quantmill.jobs.harness import Job
from quantmill.jobs.tokenizers import hide_torch
from quantmill.records.results import Hardware
from quantmill.records.speculative import Speculation, SpeculativeResult
from quantmill.runtimes.llamacpp import server
from quantmill.runtimes.llamacpp.engine import Engine
from quantmill.system import devices

SELF = "self"
KINDS_OF_TEXT = ("prose", "code", "maths", "chat")

_PROMPT_TOKENS = 256
_COUNTS = ("predicted_n", "predicted_ms", "draft_n", "draft_n_accepted")


def draft_flags(engine: Engine, draft: Path | None, tokens: int | None) -> list[str]:
    """Return the flags that turn on a draft, or without one the prediction layers. Newer servers must be told how."""
    server.require(engine, () if draft else ["draft-mtp"])
    usage, flags = engine.usage(server.TOOL), ["-md", str(draft)] if draft else []
    if "draft-simple" in usage or not draft:
        flags += ["--spec-type", "draft-simple" if draft else "draft-mtp"]
    longest = "--spec-draft-n-max" if "--spec-draft-n-max" in usage else "--draft-max"
    return flags + [longest, str(tokens)] * bool(tokens)


def measure(job: Job) -> SpeculativeResult:
    """Measure what a draft gains. Both runs decode greedily, so they write the same text but for rounding."""
    hide_torch()
    settings, engine, draft = job.spec.settings, job.engine, job.spec.parents.get("draft")
    flags = draft_flags(engine, draft.artifact if draft else None, settings["tokens"])
    with job.backend.open(job) as (_, tokenizer, _):

        def tokens(prompt: prompts.SeedPrompt) -> list[int]:
            turns, is_chat = [{"role": "user", "content": prompt.text}], prompt.is_request and tokenizer.has_template
            text = tokenizer.render(turns, prompt=True, enable_thinking=False) if is_chat else prompt.text
            return tokenizer.encode(text, special=True)

        asked = {kind: [*map(tokens, prompts.held_out(kind))] for kind in KINDS_OF_TEXT}
    plain, drafted = (_counts(engine, job.file("file"), own, asked, settings["generate"]) for own in ([], flags))
    if not any(counts["predicted_n"] for counts in drafted.values()):
        raise QuantmillError("none of the file's answers is valid text, so they cannot be timed; use more bits")
    if not any(counts["draft_n"] for counts in drafted.values()):
        raise QuantmillError(
            f"llama.cpp {engine.version} served the file without the draft, as it does if their vocabularies differ or "
            "it cannot speculate with this architecture; its log says which. Use another draft, or a newer engine"
        )
    hardware = Hardware(cpu=devices.cpu_name(), threads=engine.threads, gpus=engine.gpus, offload=None)
    runs = [
        Speculation(
            draft=draft.key["model"] if draft else SELF,
            draft_variant=settings["variant"],
            text=kind,
            acceptance=counts["draft_n_accepted"] / counts["draft_n"],
            speedup=_rate(counts) / _rate(plain[kind]),
            decode_tps=_rate(counts),
            drafted=counts["draft_n"],
            flags=flags,
            hardware=hardware,
        )
        for kind, counts in drafted.items()
        if counts["draft_n"] and plain[kind]["predicted_ms"]  # Otherwise the answers ended at once, or were withheld.
    ]
    return SpeculativeResult(runs=runs)


def _counts(
    engine: Engine, model: Path, flags: Sequence[str], asked: Mapping[str, list[list[int]]], generate: int
) -> dict[str, Counter[str]]:
    """Add up the server's own timings for each kind of text. A first request, which warms it up, is left out."""
    every = [(kind, prompt) for kind, some in asked.items() for prompt in some]
    context, found = max(len(prompt) for _, prompt in every) + generate + _PROMPT_TOKENS, dict[str, Counter[str]]()
    with server.serve(engine, model, ["-c", context, *flags]) as complete:
        request = {"temperature": 0, "cache_prompt": False, "n_predict": generate}
        complete(request | {"prompt": every[-1][1][:2], "n_predict": 4})
        for kind, prompt in tqdm(every, "With the draft" if flags else "Without the draft", unit="answer"):
            timings = (complete(request | {"prompt": prompt}) or {}).get("timings", {})
            found.setdefault(kind, Counter()).update({name: timings.get(name, 0) for name in _COUNTS})
    return found


def _rate(counts: Counter[str]) -> float:
    return 1000 * counts["predicted_n"] / counts["predicted_ms"]


def cost(work: Workload) -> Cost:
    """A draft is assumed to have a quarter of the file's size, and to gain nothing."""
    steps = work.spec.settings["generate"] * sum(len(prompts.held_out(kind)) for kind in KINDS_OF_TEXT)
    seconds = 2 * (work.running_seconds(steps, passes=steps) + 5 * steps * work.token_seconds)
    return Cost(0, LIBRARY_BYTES + work.loaded_bytes + work.file_bytes // 4, seconds)
