# quantmill: one config in, a catalog of measured model variants out.

from quantmill import paths
from quantmill.workflow.lifecycle import COMMAND, PYTHON, finish, finish_failed, load_plan, start

plan = load_plan(workflow)
workflow.localrules(*plan.local_rules())


resource_scopes:
    turn="local",


wildcard_constraints:
    model="[^/]+",
    variant="[^/]+",
    corpus="[^/]+",
    task="[^/]+",
    cache="[^/]+",
    share="[^/]+",
    place="[^/]+",
    draft="[^/]+",
    projector="[^/-]+",


rule all:
    """Every result is listed, so that a job that failed is tried again."""
    input:
        plan.results,
        paths.CATALOG_FILES,


include: "workflow/rules/common.smk"
include: "workflow/rules/sources.smk"
include: "workflow/rules/calibrate.smk"
include: "workflow/rules/experts.smk"
include: "workflow/rules/padding.smk"
include: "workflow/rules/quantize.smk"
include: "workflow/rules/scatter.smk"
include: "workflow/rules/safetensors.smk"
include: "workflow/rules/mlx.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/accuracy.smk"
include: "workflow/rules/vision.smk"
include: "workflow/rules/vllm.smk"
include: "workflow/rules/catalog.smk"
include: "workflow/rules/registered.smk"


onstart:
    start(plan)


onsuccess:
    finish()


onerror:
    finish_failed(plan)
