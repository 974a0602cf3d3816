"""Give each tensor of a tuned variant its type."""

from quantmill.jobs.harness import Job, main
from quantmill.methods.tuned import allocating
from quantmill.methods.tuned.statistics import Statistics
from quantmill.records.results import AllocateResult, BudgetResult


def run(job: Job) -> AllocateResult:
    budget = job.result("budget", BudgetResult)
    allocation = allocating.allocate(budget, Statistics.load(job.file("statistics")), fold=job.spec.settings["fold"])
    choices = allocation.tensors
    with job.output() as path:
        allocation.save(path)
    return AllocateResult(
        target=budget.target,
        short=sum(budget.options[name][choice.type] for name, choice in choices.items()) < budget.least_bytes,
        plain_tensors={name: choice.reason for name, choice in choices.items() if choice.reason},
        unmeasured_tensors=[name for name, choice in choices.items() if not choice.measured],
        unreached_experts={name: found for name, choice in choices.items() if (found := choice.unreached_experts)},
        raised_tensors=[name for name, choice in choices.items() if choice.raised],
    )


if __name__ == "__main__":
    main(run)
