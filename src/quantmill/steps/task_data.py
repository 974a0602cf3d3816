"""Fetch a task's datasets, and prove that its prompts can be built from them."""

from quantmill.config.accuracy import Task
from quantmill.records.accuracy import TaskDataResult
from quantmill.steps.harness import Job, main
from quantmill.tasks import index


def run(job: Job) -> TaskDataResult:
    from quantmill.tasks import data, loading, scoring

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
