"""Turn a tuned variant's target into bytes, and refuse one that cannot be met."""

from quantmill.config.matrix import Keep, Target
from quantmill.methods.tuned import budget
from quantmill.records.results import BudgetResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> BudgetResult:
    target, keep = (
        Target.model_validate(job.spec.settings["target"]),
        map(Keep.model_validate, job.spec.settings["keep"]),
    )
    return budget.resolve(job.engine, job.file("reference"), target, list(keep))


if __name__ == "__main__":
    main(run)
