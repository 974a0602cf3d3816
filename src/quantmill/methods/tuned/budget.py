"""A target becomes a budget of bytes and the types on offer. Only a header is read, so a bad one is refused early."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

from quantmill import text
from quantmill.config import gguf_types
from quantmill.config.expansion import Keep, Target
from quantmill.config.hardware import Device
from quantmill.errors import QuantmillError, suggestion
from quantmill.fit import anatomy, memory
from quantmill.fit.setup import Setup
from quantmill.methods.recipes import quantized_names, recipe_types
from quantmill.methods.tuned.machine import Options, Placer
from quantmill.model.stored import StoredTensor, TensorType, padded
from quantmill.quant.allocation import FILL
from quantmill.records.allocation import RowSize, TargetMachine
from quantmill.records.outline import Outline
from quantmill.records.results import BudgetResult
from quantmill.runtimes.llamacpp import gguf_files
from quantmill.runtimes.llamacpp.engine import Engine

_ROOMY_BITS = 2.5  # Q2_0 is offered only where the other tensors could not have this many bits without it.


def resolve(
    engine: Engine,
    reference: Path,
    target: Target,
    keep: Sequence[Keep],
    devices: Sequence[Device] = (),
    wide: Collection[str] = (),
    taken_bytes: int = 0,
    unpadded: Path | None = None,
    added_header_bytes: int = 0,
    matched: RowSize | None = None,
) -> BudgetResult:
    """Return each tensor's options and their budget.

    `wide` names the tensors with values beyond F16's range, and a projector has `taken_bytes` of the devices' memory.
    A reference that is padded takes its `match` and its bits per weight from the one that is `unpadded`.
    The file's header will be longer than the reference's by `added_header_bytes`.
    `matched` is the row that the target names, if it names one.
    """
    tensors, known = gguf_files.tensors(engine, reference), engine.tensor_types
    outline = gguf_files.outline(engine, reference)[0]
    originals = gguf_files.tensors(engine, unpadded) if unpadded else tensors
    quantized = quantized_names(engine, reference, tensors)
    unrounded = dict.fromkeys(quantized.intersection(wide), "BF16")
    pinned = _pinned(tensors, quantized, keep, known) | unrounded
    # What the devices do not hold costs them nothing, so it gets the highest type.
    elsewhere = anatomy.not_loaded(outline, unified=devices[0].unified) if target.fit else set()
    pinned = dict.fromkeys(elsewhere & quantized, gguf_types.HIGHEST_TYPE) | pinned
    parameters = sum(tensor.elements for tensor in originals)

    def stored_bytes(tensor: StoredTensor, kind: str) -> int:
        """Return the bytes that count towards the target. One in bits per weight leaves out the padding."""
        size_bytes = known[kind].bytes_for(tensor.elements)
        return size_bytes if target.bpw else padded(size_bytes)

    def offered(*, two_bit: bool) -> dict[str, dict[str, int]]:
        found = {}
        for tensor in (tensor for tensor in tensors if tensor.name in quantized):
            kinds = gguf_types.candidates(tensor.columns, two_bit=two_bit)
            kinds = (pinned[tensor.name],) if tensor.name in pinned else kinds
            found[tensor.name] = {kind: stored_bytes(tensor, kind) for kind in kinds}
        return found

    options = offered(two_bit=False)
    elements = {tensor.name: tensor.elements for tensor in tensors if tensor.name in quantized}
    header_bytes = 0 if target.bpw else tensors[0].offset + added_header_bytes
    fixed_bytes = header_bytes + sum(stored_bytes(t, t.kind) for t in tensors if t.name not in quantized)
    recipe = recipe_types(engine, unpadded or reference, tensors, target.match) | unrounded if target.match else {}
    highest_bytes = sum(max(sizes.values()) for sizes in options.values())
    machine = _machine(target, devices, outline, taken_bytes) if target.fit and target.fit.ram else None
    if recipe:
        total_bytes = header_bytes + sum(stored_bytes(tensor, recipe[tensor.name]) for tensor in originals)
    elif matched:
        total_bytes = matched.bytes
        recipe = matched.tensor_types if quantized <= matched.tensor_types.keys() else {}
    elif machine or target.kld:  # Later jobs decide how much of this they use.
        total_bytes = fixed_bytes + highest_bytes
    elif target.fit:
        highest = {name: max(sizes, key=sizes.__getitem__) for name, sizes in options.items()}
        model, setup = anatomy.anatomy(outline), Setup.of(target.fit, devices)
        setup.check(model)
        total_bytes = header_bytes + memory.room_for_weights(model, setup, anatomy.gguf_sizes(outline, highest))
        total_bytes -= taken_bytes
        total_bytes += sum(stored_bytes(t, highest.get(t.name, t.kind)) for t in tensors if t.name in elsewhere)
    else:
        total_bytes = target.size_bytes or math.floor((target.bpw or 0) * parameters / 8)

    # Older programs do not load Q2_0, so a file that stands in for a stock one never has it.
    may_have_two_bit = gguf_types.TWO_BIT_TYPE in known and not target.match
    if may_have_two_bit and _is_cramped(options, elements, total_bytes - fixed_bytes, machine):
        options = offered(two_bit=True)
    if machine:
        _check_room(target, machine, options)
    smallest_bytes = fixed_bytes + sum(min(sizes.values()) for sizes in options.values())
    if smallest_bytes > total_bytes:
        smallest = {
            tensor.name: min(sizes, key=sizes.__getitem__)
            for tensor in tensors
            for sizes in [options.get(tensor.name, {tensor.kind: 0})]
        }
        data_bytes = [known[smallest[tensor.name]].bytes_for(tensor.elements) for tensor in tensors]
        file_bytes = tensors[0].offset + added_header_bytes + sum(map(padded, data_bytes))
        bpw = 8 * sum(data_bytes) / parameters
        raise QuantmillError(
            f"{target.label} is too small: the smallest possible file has {file_bytes} bytes "
            f"({math.ceil(file_bytes / 1e4) / 100:.2f} MB, {math.ceil(100 * bpw) / 100:.2f} bpw); "
            + ("choose fewer tokens, a smaller cache_type or a larger card" if target.fit else "ask for at least that")
            + (", or give `fit` your `ram`" if target.fit and not devices[0].unified else "")
            + (", or keep fewer tensors" if keep else "")
            + "".join(f"; {reason}" for reason in why_not_smaller(outline))
        )
    # A stock file's header is longer than this one, by the few keys that describe its importance matrix.
    least_bytes = math.ceil(FILL * (total_bytes + (256 if target.match else 0))) - fixed_bytes
    return BudgetResult(
        target=target.label,
        most_bytes=total_bytes - fixed_bytes,
        least_bytes=0 if machine or target.kld else least_bytes,
        options=options,
        elements=elements,
        stock_types={name: kind for name, kind in recipe.items() if name in quantized},
        machine=machine,
    )


def _is_cramped(options: Options, elements: Mapping[str, int], most_bytes: int, machine: TargetMachine | None) -> bool:
    """Say whether the target can be met only with the very smallest types, or not at all."""
    roomy = {
        name: {kind: size for kind, size in sizes.items() if 8 * size >= _ROOMY_BITS * elements[name]} or sizes
        for name, sizes in options.items()
    }
    if machine:
        return not Placer(machine, roomy).has_room()
    return sum(min(sizes.values()) for sizes in roomy.values()) > most_bytes


def _machine(target: Target, devices: Sequence[Device], outline: Outline, taken_bytes: int) -> TargetMachine:
    """Return the machine of a target with RAM."""
    assert target.fit
    Setup.of(target.fit, devices).check(anatomy.anatomy(outline))
    return TargetMachine(target=target.fit, devices=[*map(asdict, devices)], outline=outline, taken_bytes=taken_bytes)


def _check_room(target: Target, machine: TargetMachine, options: Options) -> None:
    """Refuse a machine that cannot run even the smallest file."""
    assert target.fit
    placer = Placer(machine, options)
    if placer.has_room():
        return
    if target.fit.min_tps and placer.smallest_tps < target.fit.min_tps:
        raise QuantmillError(
            f"fit.min_tps: even the smallest file would decode at an estimated {placer.smallest_tps:.1f} tokens/s "
            f"there; ask for less than that, or choose a larger card"
        )
    raise QuantmillError(
        f"{target.label} is too small: the smallest possible file has {text.size(placer.smallest.file_bytes)}; "
        "choose fewer tokens, a smaller cache_type, a larger card or more RAM"
        + "".join(f"; {reason}" for reason in why_not_smaller(machine.outline))
    )


def why_not_smaller(outline: Outline) -> list[str]:
    """Say why a file cannot be smaller, if that is for experts in MXFP4, or for rows that padding would help."""
    widths = sorted({tensor.shape[0] for tensor in outline.tensors if tensor.kind == "MXFP4"})
    lengths = (tensor.shape[0] for tensor in outline.tensors if ".ffn_down" in tensor.name and tensor.is_matrix)
    if not widths and (narrow := [own for own in lengths if gguf_types.candidates(own) == gguf_types.NARROW_TYPES]):
        has_two_bit = gguf_types.TWO_BIT_TYPE in outline.block_sizes and narrow[-1] % 64 == 0
        bits = 2.25 if has_two_bit else 4.5
        return [f"its down projections have rows of {narrow[-1]}, which need {bits} bits a weight without `pad: true`"]
    if widths and all(gguf_types.candidates(width) == gguf_types.NARROW_TYPES for width in widths):
        rows = " and ".join(map(str, widths))
        return [f"its experts are in MXFP4, at 4.25 bits, and no smaller type holds their rows of {rows} weights"]
    if widths:
        return ["its experts are in MXFP4, at 4.25 bits, which only a `stock` type or SINQ rounds again"]
    return []


def _pinned(
    tensors: Sequence[StoredTensor], quantized: Collection[str], keep: Sequence[Keep], known: Mapping[str, TensorType]
) -> dict[str, str]:
    """Return the types that `keep` sets. The first pattern to match whole parts of a tensor's name decides."""
    pinned: dict[str, str] = {}
    for entry in keep:
        matching = [tensor for tensor in tensors if fnmatchcase(f".{tensor.name}.", f"*.{entry.pattern}.*")]
        if not matching:
            parts = dict.fromkeys(name.split(".")[-2] for name in sorted(quantized))
            raise QuantmillError(f'keep: "{entry.pattern}" matches no tensor; {suggestion(entry.pattern, parts)}')
        for tensor in (tensor for tensor in matching if tensor.name in quantized):
            kind = pinned.setdefault(tensor.name, entry.type or tensor.kind)
            if kind not in known:
                raise QuantmillError(f"keep: this engine has no {kind}; choose another type, or a newer engine")
            if tensor.columns % known[kind].block:
                raise QuantmillError(
                    f"keep: {tensor.name} cannot be {kind}, as its rows of {tensor.columns} do not divide into "
                    f"blocks of {known[kind].block}; choose from {', '.join(gguf_types.NARROW_TYPES)}"
                )
    return pinned
