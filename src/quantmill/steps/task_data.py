"""Fetch a task's datasets, and prove that its prompts can be built from them."""

from quantmill.config.accuracy import Task
from quantmill.evaluate.tasks import index
from quantmill.jobs.harness import Job, main
from quantmill.records.accuracy import TaskDataResult


def run(job: Job) -> TaskDataResult:
    from quantmill.evaluate.tasks import data, loading, scoring

    task = Task.model_validate(job.spec.settings["task"])
    definition = index.define(task)
    with job.output() as folder, loading.explained(task):
        folder.mkdir()
        loaded = loading.load(task, definition, data.fetching(task, definition, job.spec.settings["commits"], folder))
        digest = loaded.digest()
        if not definition.executes:
            scoring.rehearse(loaded)
    return TaskDataResult(sha256=digest, items=sum(map(len, loaded.chosen.values())), warnings=loaded.warnings)


if __name__ == "__main__":
    main(run)
