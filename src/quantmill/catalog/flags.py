"""Flags tell a reader what they should know about a file before choosing it."""

from collections.abc import Iterator, Mapping

from quantmill import text
from quantmill.config.gguf_types import BLIND_BITS, FLOAT_TYPES
from quantmill.fit import vllm
from quantmill.methods.tuned import kld_search
from quantmill.records.catalog import FOLDED, NO_VLLM, Flag
from quantmill.records.jobs import Row
from quantmill.records.lock import ModelPin
from quantmill.records.results import AllocateResult, Divergence, EffortStage, FileResult, ParityResult

_SAME_SIZE = 0.995  # A source's tensors take about this share of its files, which also hold headers.


def _tuning_flags(found: AllocateResult, kld: float | None) -> list[Flag]:
    flags = []
    if found.short:
        flags.append(Flag(code="short", message=f"no higher types fit, so it is more than 0.5% below {found.target}"))
    if names := found.unmeasured_tensors:
        message = (
            f"calibration never saw {len(names)} of its matrices used, such as {names[0]}; their types are guessed"
        )
        flags.append(Flag(code="unmeasured", message=message))
    if kld:
        flags += kld_search.flags(kld, found.candidates)
    elif found.candidates:
        kept = {each.pruned_experts.kept if each.pruned_experts else "all": each for each in found.candidates}
        tried = "; ".join(f"{text.with_error(own.kld, own.kld_stderr)} with {n} experts" for n, own in kept.items())
        corpus = found.candidates[0].corpus
        message = f"of these files of its size, it has the lowest KLD on held-out windows of {corpus}: {tried}"
        flags.append(Flag(code="chosen", message=message))
    return [*flags, *_raised(found.raised_tensors), *_unreached(found.unreached_experts)]


def _raised(names: list[str]) -> Iterator[Flag]:
    if names:
        message = f"{len(names)} tensors, such as {names[0]}, lack importance data and are raised to {BLIND_BITS} bits"
        yield Flag(code="raised", message=message)


def _dropped(stages: list[EffortStage]) -> Iterator[Flag]:
    for stage in stages:
        if not stage.kept:
            why = f"raised the held-out KLD of {', '.join(stage.worse)}" if stage.worse else "gained nothing"
            message = f"its {stage.name} on {stage.tokens:,} tokens {why}, and is left out; try more `tokens`"
            yield Flag(code="effort", message=message)


def _unreached(by_tensor: Mapping[str, list[int]]) -> list[Flag]:
    experts = {(name.split(".")[1], expert) for name, some in by_tensor.items() for expert in some}
    message = f"calibration never reached {len(experts)} experts, so they are rounded blindly; use more or wider text"
    return [Flag(code="unreached", message=message)] if experts else []


def of_file(row: Row, file: FileResult, twins: list[str]) -> list[Flag]:
    flags = []
    if row.parity and (parity := row.parity.find(ParityResult)) and parity.mismatch:
        flags.append(Flag(code="mismatch", message=f"the GGUF is not the same model as its source: {parity.mismatch}"))
    if row.variant and row.variant.fold:
        message = "scales are moved between its tensors, so a LoRA adapter of the original model does not fit it"
        flags.append(Flag(code=FOLDED, message=message))
    if file.fallback_tensors:
        total = sum(kind != "F32" for kind in file.tensor_types.values())
        used = ", ".join(sorted({file.tensor_types[name] for name in file.fallback_tensors}))
        message = f"{len(file.fallback_tensors)} of {total} matrices fell back to {used}"
        flags.append(Flag(code="fallback", message=f"{message}, as their rows do not divide into blocks"))
    if (swept := file.first_tokens) and swept.failed:
        message = (
            f"it fails on a text that opens with {swept.worst_token!r}: its KLD there is {swept.worst_kld:.3g}, "
            f"against {swept.median_kld:.3g} after most tokens; choose a larger size"
        )
        flags.append(Flag(code="first-token", message=message))
    flags += [*_raised(file.raised_tensors), *_dropped(file.effort)]
    if (names := file.wide_tensors) and row.variant and file.type not in ("BF16", "F32"):
        message = f"{len(names)} tensors, such as {names[0]}, have values beyond F16's range and are not quantized"
        flags.append(Flag(code="wide", message=message))
    flags += _unreached(file.unreached_experts) + [Flag(code="repaired", message=repair) for repair in file.repairs]
    target = row.variant and row.variant.target
    if row.allocation and (allocated := row.allocation.find(AllocateResult)):
        flags += _tuning_flags(allocated, target.kld if target else None)
    if row.header and target and target.size_bytes and (over := file.bytes - target.size_bytes) > 0:
        flags.append(Flag(code="over-budget", message=f"its edited header makes it {over} bytes larger than asked for"))
    if others := [name for name in twins if name != row.name]:
        flags.append(Flag(code="identical", message=f"its tensors are identical to those of {', '.join(others)}"))
    return flags


def of_origin(
    row: Row, file: FileResult, pin: ModelPin, reference: FileResult | None, divergence: Mapping[str, Divergence]
) -> Iterator[Flag]:
    """Yield the flags that come from a file's source, and from how a safetensors variant was made."""
    source_bytes = pin.weight_bytes
    kind = reference.type if pin.is_gguf and reference and reference.type not in FLOAT_TYPES else pin.shape.quantization
    same = reference.bpw if pin.is_gguf and reference else _SAME_SIZE * 8 * source_bytes / file.parameters
    if pin.shape.towers and not (row.variant or getattr(row, "projectors", None)):
        message = f"only the text model is used, without the source's {' and '.join(pin.shape.towers)} part"
        yield Flag(code="text-only", message=message)
    if kind and not row.variant:
        message = f"it is itself quantized ({kind}), so divergence leaves out what that has lost"
        yield Flag(code="quantized-source", message=message)
    elif kind and file.bpw >= same:
        message = f"it is no smaller than its quantized source of {text.size(source_bytes)}, and cannot be better"
        yield Flag(code="larger", message=message)
    if made := file.quantization:
        yield from (Flag(code="limited", message=note) for note in made.notes)
        if not made.activations and "MXFP4" in file.tensor_types.values():
            message = "on Blackwell cards vLLM rounds its activations to 4 bits too, which its KLD here leaves out"
            yield Flag(code="limited", message=message)
        if made.unseen:
            message = f"calibration never reached {len(made.unseen)} matrices, such as {made.unseen[0]}"
            yield Flag(code="unreached", message=f"{message}, so they are rounded plainly; use more or wider text")
    if made and made.layout == "compressed-tensors" and row.variant and row.variant.scheme:
        has_experts = bool(reference and any("_exps." in name for name in reference.tensor_types))
        sizes = {"group_size": made.group_size, "hidden": pin.shape.hidden_size}
        if why := vllm.refusal(row.variant.scheme, file.tensor_types, has_experts=has_experts, **sizes):
            yield Flag(code=NO_VLLM, message=f"vLLM would not load it, as {why}")
    aim = row.variant and (row.variant.scheme or row.variant.target)
    budget = aim.kld if aim else None
    for corpus, found in divergence.items():
        if budget and found.kld > budget:
            yield Flag(
                code="over-budget", message=f"its KLD on {corpus} is {found.kld:.3g}, above the {budget:g} asked for"
            )
