# quantmill: one config in, a catalog of measured model variants out.

from quantmill import paths
from quantmill.workflow import PYTHON, finish, finish_failed, load_plan, start, step

plan = load_plan(workflow)


def all_cores(wildcards):
    """A job that takes every core runs alone, so it also has the GPUs to itself."""
    return workflow.cores


wildcard_constraints:
    model="[^/]+",
    variant="[^/]+",
    corpus="[^/]+",
    task="[^/]+",
    cache="[^/]+",


rule all:
    """Every result is listed, so that a job that failed is tried again."""
    input:
        plan.results(),
        plan.catalog.record,
        paths.CATALOG_FILES,


include: "workflow/rules/sources.smk"
include: "workflow/rules/calibrate.smk"
include: "workflow/rules/quantize.smk"
include: "workflow/rules/checkpoints.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/accuracy.smk"
include: "workflow/rules/catalog.smk"


onstart:
    start(plan, workflow)


onsuccess:
    finish()


onerror:
    finish_failed(plan)
