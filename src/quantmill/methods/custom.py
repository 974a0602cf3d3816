"""A user can bring an importance matrix and a list of tensor types for a stock file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantmill import files, paths
from quantmill.config import type_lists
from quantmill.config.expansion import Variant
from quantmill.config.gguf_types import BLIND_SUBSTITUTES, FLOAT_TYPES, TWO_BIT_NUMBER, TWO_BIT_TYPE, WEIGHTED_TYPES
from quantmill.config.type_lists import TypeRule
from quantmill.config.variants import names_gguf
from quantmill.errors import QuantmillError
from quantmill.formats import gguf_header, imatrix
from quantmill.jobs.costs import LIBRARY_BYTES, Cost
from quantmill.jobs.graph import PlannedModel
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import JobKind
from quantmill.methods import sameness
from quantmill.model.stored import EMBEDDINGS, HEAD, StoredTensor
from quantmill.records.jobs import Link
from quantmill.records.lock import GGUF_SHAPE, ModelPin
from quantmill.records.results import FileResult, ImatrixResult
from quantmill.runtimes.llamacpp import gguf_files, importance, tools
from quantmill.runtimes.llamacpp.engine import Engine


def read_files(variant: Variant) -> Variant:
    """Check the files that a variant names, and return it with its rules and the hash of its matrix."""
    found: dict[str, Any] = {}
    if variant.imatrix_file:
        imatrix.read(path := Path(variant.imatrix_file).expanduser())
        (found["imatrix_sha256"],) = files.digests([path])
    if variant.tensor_types and not names_gguf(variant.tensor_types):
        path = Path(variant.tensor_types).expanduser()
        if path.resolve().is_relative_to(Path(paths.CATALOG_JSON).parent.resolve()):
            raise QuantmillError(f"each run writes {path} anew, or deletes it; copy it out of {paths.RESULTS}/ first")
        found["type_rules"] = type_lists.read(path)
    return variant.model_copy(update=found)


def with_types_of(variant: Variant, shards: Sequence[Path], model: ModelPin) -> Variant:
    """Return a variant with the types in the headers of a GGUF's shards, which need hold no more than those."""
    from gguf import GGMLQuantizationType  # It is slow to import.

    source, headers = str(variant.tensor_types), [gguf_header.read(shard) for shard in shards]
    metadata = headers[0].metadata()
    if metadata.get("split.count", 1) > len(shards):
        raise QuantmillError(f"{source} is one of several shards; name it again as in x-00001-of-00002.gguf")
    hidden = metadata.get(f"{metadata.get('general.architecture')}.embedding_length")
    theirs = GGUF_SHAPE.model_copy(update={"hidden_size": hidden})
    sameness.refuse(source, model.source, sameness.of_shapes(theirs, model.shape))
    names = {kind.value: kind.name for kind in GGMLQuantizationType} | {TWO_BIT_NUMBER: TWO_BIT_TYPE}
    matrices = (tensor for header in headers for tensor in header.tensors if len(tensor.shape) > 1)
    types = {tensor.name: names.get(tensor.type_number, f"number {tensor.type_number}") for tensor in matrices}
    if not types:
        raise QuantmillError(f"{source} has no matrices; name a GGUF of the model")
    for name, kind in types.items():
        if kind not in type_lists.TYPES:
            raise QuantmillError(f"{source} has {name} in {kind}, which quantmill cannot make; name another file")
    return variant.model_copy(update={"type_rules": type_lists.copied(types)})


def add_matrix(model: PlannedModel, variant: Variant) -> Link:
    """Add the job that takes a variant's matrix in. Each file's header names the copy, so that goes by its hash."""
    settings = {"path": str(variant.imatrix_file), "sha256": variant.imatrix_sha256}
    return model.add("given_imatrix", [str(variant.imatrix_sha256)[:12]], settings, **model.proven)


def _take_in(job: Job) -> ImatrixResult:
    """Check a matrix against the model, and write it as a GGUF that has no name of a local file in it.

    Taking that copy in again gives the same bytes, so a release can carry it in place of the user's file.
    """
    model, source = job.spec.key["model"], Path(job.spec.settings["path"]).expanduser()
    if files.digests([source]) != [job.spec.settings["sha256"]]:
        raise QuantmillError(f"{source} has changed since the run started; run again")
    given = imatrix.read(source)
    with job.output() as path:
        tensors = {tensor.name: tensor for tensor in gguf_files.tensors(job.engine, job.file("reference"))}
        blocks, unknown = set(map(_block, tensors)), [name for name in given.entries if name not in tensors]
        if len(unknown) == len(given.entries) or not blocks.issuperset(map(_block, unknown)):
            raise QuantmillError(f"{source} has {unknown[-1]}, which {model} lacks; name a matrix of this model")
        entries = {
            name: _shaped(source, tensors[name], *found) for name, found in given.entries.items() if name in tensors
        }
        importance.write(path, entries, "given", given.chunks, given.length)
        warnings = importance.check(job.engine, job.file("reference"), path)
        if unknown:
            warnings.append(f"{len(unknown)} entries, such as {unknown[0]}, are for no tensor, and are left out")
        return ImatrixResult(
            sha256=files.sha256(path),
            tokens=given.chunks * given.length,
            engine=job.engine.info,
            warnings=[f"{model}, the given importance matrix: {warning}" for warning in warnings],
        )


def _block(name: str) -> str:
    return name.split(".")[1] if name.startswith("blk.") else ""


def _shaped(source: Path, tensor: StoredTensor, sums: NDArray[Any], counts: NDArray[Any]) -> list[NDArray[Any]]:
    """Return a row of sums and a count for each of a tensor's matrices. A row of zeros counts as never reached."""
    if sums.size != tensor.matrices * tensor.columns or counts.size not in (1, tensor.matrices):
        raise QuantmillError(
            f"{source} has {sums.size} values for {tensor.name}, which needs {tensor.matrices * tensor.columns}; "
            "name a matrix of this model"
        )
    if not all((np.isfinite(values) & (values >= 0)).all() for values in (sums, counts)):
        raise QuantmillError(f"{source} has a value for {tensor.name} that is negative or not finite; use another")
    rows = sums.reshape(tensor.matrices, tensor.columns)
    return [rows, np.where(rows.any(axis=1), counts, 0)]


class Listed(NamedTuple):
    """These are the types that a list gives to a model's tensors."""

    types: dict[str, str]
    unfit: list[str]  # The rows of these do not divide into their type's blocks, so llama-quantize takes another.

    def confirmed(self, made: FileResult, overruled: Collection[str]) -> FileResult:
        """Check that the file has these types, and flag only those tensors that could not take theirs."""
        for name, kind in self.types.items():
            if made.tensor_types[name] != kind and name not in self.unfit and name not in overruled:
                raise QuantmillError(
                    f"tensor_types: llama-quantize made {name} {made.tensor_types[name]}, and not {kind}; "
                    "choose another `type`, or use another engine"
                )
        others = [name for name in made.fallback_tensors if name not in self.types]
        return made.model_copy(update={"fallback_tensors": others + self.unfit})


def resolve(engine: Engine, model: Path, rules: Sequence[TypeRule], covered: Collection[str]) -> Listed:
    """Apply rules to a model, and refuse one that llama-quantize would ignore. `covered` have importance data."""
    if not rules:
        return Listed({}, [])
    tensors = {tensor.name: tensor for tensor in gguf_files.tensors(engine, model)}
    known = engine.tensor_types
    changes = tools.changes(engine, model, "Q4_K_M", with_imatrix=True)
    free = {name for name, (_, new) in changes.items() if new not in FLOAT_TYPES}
    matches = type_lists.matches(rules, list(tensors))
    if rules[0].is_copied:
        _check_copied(rules, {name for names in matches for name in names}, free, tensors)
    for rule, names in zip(rules, matches, strict=True):
        if rule.type not in known:
            raise QuantmillError(
                f"tensor_types: this engine has no {rule.type}; choose another type, or a newer engine"
            )
        if not rule.is_copied and not any(name in free or tensors[name].kind == rule.type for name in names):
            what = f"only tensors that are never quantized, such as {names[0]}" if names else "no tensor"
            raise QuantmillError(f"tensor_types: {rule} matches {what}; use GGUF's names, such as {min(free)}")
    types = type_lists.apply(rules, sorted(free))
    unfit = [name for name, kind in types.items() if tensors[name].columns % known[kind].block]
    for name, kind in types.items():
        needs_data = kind in (BLIND_SUBSTITUTES if name in (EMBEDDINGS, HEAD) else WEIGHTED_TYPES)
        if needs_data and name not in covered and name not in unfit:
            raise QuantmillError(
                f"tensor_types: {name} cannot be {kind} without importance data; give it another type, or a matrix "
                "that covers it"
            )
    return Listed(types, unfit)


def _check_copied(rules: Sequence[TypeRule], listed: set[str], free: set[str], names: Collection[str]) -> None:
    """Refuse the types of another model. Converters differ only in a few tensors, and in keeping prediction layers."""

    def depth(some: Collection[str]) -> int:
        return len({_block(name) for name in some} - {"", *(_block(name) for name in some if ".nextn." in name)})

    theirs, ours = depth([rule.pattern.strip("^$").replace("\\", "") for rule in rules]), depth(names)
    if theirs != ours:
        raise QuantmillError(f"tensor_types: that GGUF has {theirs} blocks, not {ours}; name one of this model")
    if 2 * len(free & listed) < len(free):
        raise QuantmillError(f"tensor_types: that GGUF lacks {min(free - listed)} and more; name one of this model")


REGISTERED = (
    JobKind(
        "given_imatrix",
        ("model", "corpus"),
        _take_in,
        ImatrixResult,
        lambda work: Cost(size_bytes := work.counts.parameters // 500, LIBRARY_BYTES + 3 * size_bytes, 5),
        outputs=(paths.GIVEN_IMATRIX,),
        local=True,
        most_cores=1,
    ),
)
