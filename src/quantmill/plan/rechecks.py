"""These checks tell whether a fault that has been corrected touched an earlier result.

Each takes the plan, a job and that job's earlier record.
"""

import json
from pathlib import Path

from quantmill.jobs import trial
from quantmill.model import adapters, file_selection, folder, weight_files
from quantmill.records.jobs import Manifest, Record, Spec
from quantmill.records.lock import ADAPTER_CONFIG
from quantmill.records.results import EngineResult
from quantmill.runtimes.llamacpp import corrections


def reads_otherwise(_manifest: Manifest, spec: Spec, record: Record) -> bool:
    """Read a corpus's documents or a task's items again, and say whether they differ."""
    return bool(trial.result_of(spec)["sha256"] != record.result["sha256"])


def cuts_otherwise(manifest: Manifest, spec: Spec, record: Record) -> bool:
    """Say whether a corpus now has other windows, or other standard errors where it is scored."""
    documents = spec.parents["documents"]
    if not (documents.is_done() and documents.artifact.exists()):
        return False  # The corpus is due with its documents.
    with documents.artifact.open(encoding="utf-8") as file:
        has_conversations = any("messages" in json.loads(line) for line in file)
    if any(source.get("builtin") == "generated" for source in spec.settings["corpus"]["sources"]):
        return has_conversations  # A trial would have to run the model.
    is_scored = any(job.step == "reference_scores" and job.parents["corpus"] == spec.link for job in manifest.jobs)
    if not (has_conversations or is_scored):
        return False
    found = trial.result_of(spec)
    return bool(found["sha256"] != record.result["sha256"] or (is_scored and found["groups"]))


def misread_model(manifest: Manifest, spec: Spec, _record: Record) -> bool:
    return bool(corrections.misread(manifest.pins[spec.key["model"]]))


def misconverted_model(manifest: Manifest, spec: Spec, record: Record) -> bool:
    return bool(corrections.misconverted(manifest.pins[spec.key["model"]], record.result.get("repairs", [])))


def copied_private_files(manifest: Manifest, spec: Spec, record: Record) -> bool:
    """Say whether a variant's folder got files or paths from the training run that a local model was saved by."""
    pin = manifest.pins[spec.key["model"]]
    if pin.commit or pin.is_gguf:
        return False
    copied = {Path(name).name for name in record.files or pin.files} & pin.files.keys() - {*pin.weight_files}
    if any(not file_selection.is_needed(name) and not file_selection.is_licence(name) for name in copied):
        return True
    config = folder.read_json(folder.locate(pin, []) / "config.json")
    return folder.names_own_files("base_model", config.get("_name_or_path", ""))


def has_untied_head(manifest: Manifest, spec: Spec, _record: Record) -> bool:
    """Say whether a local model stores a head of its own, although its config ties that to the embeddings."""
    pin = manifest.pins[spec.key["model"]]
    if pin.commit or pin.is_gguf:
        return False
    place = folder.locate(pin, [])
    config = folder.read_json(place / "config.json")
    is_tied = config.get("tie_word_embeddings") or folder.text_config(config).get("tie_word_embeddings")
    names = weight_files.dtypes(place / name for name in pin.weight_files)
    return bool(is_tied) and any(name.endswith("lm_head.weight") for name in names)


def has_alpha_pattern(manifest: Manifest, spec: Spec, _record: Record) -> bool:
    pin = manifest.adapters[spec.key["model"]]
    return bool(adapters.read_settings(pin.source, folder.locate(pin, [ADAPTER_CONFIG])).alpha_pattern)


def scored_through_blas(manifest: Manifest, spec: Spec, _record: Record) -> bool:
    """Say whether a job ran quantized weights on a CPU engine that quantmill did not build, and so may have BLAS."""
    engine = spec.parents["engine"].find(EngineResult)
    if engine and (engine.info.origin not in ("conda", "path") or engine.info.backend != "CPU"):
        return False
    file = spec.parents.get("file") or spec.parents["reference"]
    if "variant" in file.key:
        return True
    return manifest.pins[spec.key["model"]].is_gguf
