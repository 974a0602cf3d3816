"""This job loads a file in vLLM and checks its logits. If that cannot be done here, it asks vLLM about other GPUs."""

import re

import numpy as np

from quantmill import text
from quantmill.backends import vllm
from quantmill.errors import QuantmillError
from quantmill.jobs.harness import Job
from quantmill.records.results import FileResult
from quantmill.records.vllm import VLLM, Environment, LoadResult
from quantmill.runtimes.vllm import client, environment, placement
from quantmill.runtimes.vllm.client import VllmError
from quantmill.system.machine import this_machine

# The probe was computed with exact activations, so quantized ones add to the error. Unrelated logits have about 1.4.
_LIMIT, _LIMIT_WITH_ROUNDED_INPUTS = 0.2, 0.8
_LACK_OF_MEMORY = re.compile(r"out ?of ?memory|(free|available|lack of) (kv cache )?memory|bad_alloc", re.IGNORECASE)


def check(job: Job) -> LoadResult:
    """Load a file in vLLM, or else put it through vLLM's selection of schemes and kernels."""
    file, found = job.result("file", FileResult), job.result(VLLM, Environment)
    if not (placement.holds(file.bytes, this_machine()) or found.options.get("cpu_offload_gb")):
        return _select(job, f"its {text.size(file.bytes)} are more than this machine holds")
    try:
        return _run(job, file)
    except VllmError as error:
        if _LACK_OF_MEMORY.search(str(error)):  # That says nothing of the file, so the next run tries again.
            raise QuantmillError(
                f"vLLM lacks memory ({error}); free some, give the job more, or set `gpu_memory_utilization` or "
                "`cpu_offload_gb` in `vllm.options`"
            ) from error
        selected = _select(job, str(error))
        # A pretended card does not outweigh a real one, unless that is too old for the scheme.
        if selected.status == "selected" and error.on_gpu and "capability" not in str(error):
            raise QuantmillError(
                f"vLLM has kernels for it, but fails on this GPU ({error}); check the log, `vllm.options` and the "
                "environment, or drop the variant"
            ) from error
        return selected


def _run(job: Job, file: FileResult) -> LoadResult:
    from quantmill.evaluate import parity

    probe = file.probe
    assert probe is not None
    prompt = [*probe.tokens, probe.tokens[0]]  # vLLM scores only the positions that have a next token.
    with vllm.load(job, len(prompt) + 1, 1, scores=True) as loaded:
        (output,) = loaded.client.run([client.scoring(prompt, -1)], 1)
        kernels = loaded.client.call("kernels")
    ids, log_probs = output.prompt_scores(len(probe.tokens))
    logits = np.take_along_axis(log_probs[:, 1:], ids[:, 1:].argsort(), 1)[:, :: probe.stride]
    error = parity.typical(parity.logit_errors(np.array(probe.logits, np.float32), logits))
    rounds = file.quantization and (file.quantization.activations or file.quantization.cache_scales)
    if error <= (_LIMIT_WITH_ROUNDED_INPUTS if rounds else _LIMIT):
        return LoadResult(status="loaded", engine=loaded.engine, kernels=kernels, logit_error=error)
    reason = f"its logits there differ by {error:.0%} from those before saving"
    return LoadResult(status="refused", reason=reason, engine=loaded.engine, kernels=kernels, logit_error=error)


def _select(job: Job, reason: str) -> LoadResult:
    cards, engine = vllm.select_file(job), environment.info(job.result(VLLM, Environment), "none")
    if refusing := [name for name, card in cards.items() if card.error]:
        reason = f"its selection of kernels for the {', '.join(refusing)} raises {cards[refusing[0]].error}"
        return LoadResult(status="refused", reason=reason, engine=engine, cards=cards)
    name = f"{job.spec.key['variant']} of {job.spec.key['model']}"
    warning = f"{name} was not run in vLLM, so its figures are from transformers: {reason}"
    return LoadResult(status="selected", reason=reason, engine=engine, cards=cards, warnings=[warning])
