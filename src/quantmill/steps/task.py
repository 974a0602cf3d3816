"""Score a file on an lm-eval task."""

from quantmill.jobs.harness import Job, main
from quantmill.records.accuracy import Items, TaskResult


def run(job: Job) -> TaskResult:
    from quantmill.evaluate.tasks import scoring
    from quantmill.evaluate.tasks.task_run import sitting  # torch reads its thread count, which `main` sets, on import

    with sitting(job) as taken, job.output() as path:
        score, items = scoring.run(taken.loaded, taken.lm)
        Items(items=items).save(path)
        scores = [item.score for item in items if item.score is not None]
        return TaskResult(**dict(taken.run()), **dict(score), item_scores=scores or None)


if __name__ == "__main__":
    main(run)
