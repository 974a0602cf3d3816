"""Turn a tuned variant's target into bytes, and refuse one that cannot be met."""

from quantmill.config.expansion import Keep, Target
from quantmill.config.hardware import Device
from quantmill.jobs.harness import Job, main
from quantmill.methods.tuned import budget
from quantmill.records.results import BudgetResult, FileResult


def run(job: Job) -> BudgetResult:
    settings = job.spec.settings
    target, keep = Target.model_validate(settings["target"]), [*map(Keep.model_validate, settings["keep"])]
    devices = [Device(**fields) for fields in settings.get("devices", ())]
    wide = job.result("reference", FileResult).wide_tensors
    return budget.resolve(job.engine, job.file("reference"), target, keep, devices, wide)


if __name__ == "__main__":
    main(run)
