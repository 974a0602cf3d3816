"""This module adds the jobs that every measurement in vLLM waits for."""

from quantmill.config.methods import SAFETENSORS
from quantmill.jobs.graph import PlannedFile
from quantmill.records.jobs import Link
from quantmill.records.vllm import LOAD, VLLM
from quantmill.schema import fingerprint


def inputs(file: PlannedFile) -> dict[str, Link]:
    """Return the parents with which a job can run this file in vLLM, or none if it is not to be given to vLLM."""
    plan = file.model.plan
    is_for_vllm = file.variant.maker.for_vllm if file.variant else file.backend.format == SAFETENSORS
    if not (plan.pins.vllm and is_for_vllm):
        return {}
    settings = plan.pins.vllm.model_dump(exclude_defaults=True)
    parents = {role: file.inputs[role] for role in ("weights", "file")}
    parents[VLLM] = plan.add(VLLM, [fingerprint(settings)[:12]], settings)
    return parents | {LOAD: file.add(LOAD, [], **parents)}
