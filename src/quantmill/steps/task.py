"""Score a file on an lm-eval task."""

from quantmill.records.accuracy import Items, TaskResult
from quantmill.steps.harness import Job, main


def run(job: Job) -> TaskResult:
    from quantmill.steps.sitting import sitting  # torch reads its thread count, which `main` sets, on import
    from quantmill.tasks import scoring

    with sitting(job) as taken, job.output() as path:
        score, items = scoring.run(taken.loaded, taken.lm)
        Items(items=items).save(path)
        scores = [item.score for item in items if item.score is not None]
        return TaskResult(**dict(taken.run()), **dict(score), item_scores=scores or None)


if __name__ == "__main__":
    main(run)
