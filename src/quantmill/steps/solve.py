"""Let a file write its solutions to a code task. They are not run here."""

from quantmill.records.accuracy import Items, Run
from quantmill.steps.harness import Job, main


def run(job: Job) -> Run:
    from quantmill.steps.sitting import sitting  # torch reads its thread count, which `main` sets, on import
    from quantmill.tasks import solving

    with sitting(job) as taken, job.output() as path:
        Items(items=solving.solve(taken.loaded, taken.lm)).save(path)
        return taken.run()


if __name__ == "__main__":
    main(run)
