"""Test a file's solutions in the sandbox."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from quantmill.evaluate.tasks.index import CODE_METRIC
from quantmill.jobs.harness import Job, main
from quantmill.maths import statistics
from quantmill.records.accuracy import Item, Items, Run, TaskResult
from quantmill.system import sandbox


def run(job: Job) -> TaskResult:
    box = sandbox.Sandbox()

    def tested(item: Item) -> Item:
        outcomes = [box.run(program) for program in item.programs]
        return item.model_copy(update={"outcomes": outcomes, "score": outcomes.count(sandbox.PASSED) / len(outcomes)})

    with ThreadPoolExecutor(job.threads) as pool, job.output() as path:
        items = list(pool.map(tested, Items.model_validate_json(job.file("solutions").read_bytes()).items))
        Items(items=items).save(path)
    scores = [item.score or 0.0 for item in items]
    return TaskResult(
        **dict(job.result("solutions", Run)),
        metric=CODE_METRIC,
        score=fmean(scores),
        stderr=statistics.stderr(scores),
        n=len(scores),
        higher_is_better=True,
        chance=0.0,
        metrics={f"{CODE_METRIC},none": fmean(scores)},
        item_scores=scores,
    )


if __name__ == "__main__":
    main(run)
