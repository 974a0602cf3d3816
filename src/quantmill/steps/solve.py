"""Let a file write its solutions to a code task. They are not run here."""

from quantmill.jobs.harness import Job, main
from quantmill.records.accuracy import Items, Run


def run(job: Job) -> Run:
    from quantmill.evaluate.tasks import solving
    from quantmill.evaluate.tasks.task_run import sitting  # torch reads its thread count, which `main` sets, on import

    with sitting(job) as taken, job.output() as path:
        Items(items=solving.solve(taken.loaded, taken.lm)).save(path)
        return taken.run()


if __name__ == "__main__":
    main(run)
