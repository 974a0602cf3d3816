"""This measurement scores each file on lm-eval tasks. Its jobs import lm-eval only when they run."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import fmean
from typing import Any

from quantmill import paths, text
from quantmill.config import matrix
from quantmill.config.accuracy import Gates, Task
from quantmill.evaluate.tasks import code, entries, index, local
from quantmill.evaluate.vllm import prerequisites
from quantmill.jobs.costs import PYTHON_BYTES, TORCH_BYTES, Cost, Workload
from quantmill.jobs.graph import PlannedFile
from quantmill.jobs.harness import Job
from quantmill.jobs.job_kind import GpuUse, HeaderUse, JobKind
from quantmill.jobs.measurement import Measurement
from quantmill.maths import statistics
from quantmill.records.accuracy import PROGRAM_MEMORY_BYTES, Item, Items, Run, TaskDataResult, TaskResult
from quantmill.records.catalog import Entry, Flag
from quantmill.records.jobs import Row
from quantmill.system import sandbox

_COLUMNS = ("metric", "score", "stderr", "n", "rank", "at_chance")
_USUAL_ITEMS, _USUAL_ITEM_TOKENS = 2000, 120
_TOKENS_OF_A_STEP = 128  # A step of generation is counted as this many tokens, with its share of the prompts.


class Tasks(Measurement):
    name, position = "tasks", 1

    def add_jobs(self, file: PlannedFile) -> dict[str, Any]:
        jobs, plan = {}, file.model.plan
        for name, task in matrix.tasks(plan.config).items():
            pin, settings = plan.pins.tasks[name], {"task": task.model_dump(exclude_defaults=True)}
            data = plan.add("task_data", [name], settings | pin.model_dump(include={"identity", "commits"}))
            answers = file.add(
                "solve" if pin.executes else "task",
                [name],
                settings | {"generates": pin.generates},
                data=data,
                **file.proven_inputs | prerequisites.inputs(file),
            )
            jobs[name] = file.add("execute", [name], solutions=answers) if pin.executes else answers
        return {self.name: jobs}

    def collect(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{self.name: scores} for scores in entries.task_entries(rows)]

    def flags(self, entry: Entry) -> Iterator[Flag]:
        if guessed := [name for name, task in entry.tasks.items() if task.at_chance]:
            yield Flag(code="chance", message=f"its score on {', '.join(guessed)} is not measurably above chance")

    def rejections(self, entry: Entry, gates: Gates) -> Iterator[str]:
        for name, task in entry.tasks.items():
            if gates.max_task_drop is not None and task.difference and task.chance is not None:
                drop = task.difference.mean * (-1 if task.higher_is_better else 1)
                if round(drop, 9) > gates.max_task_drop:
                    yield f"it loses {drop:.3g} on {name}, above gates.max_task_drop of {gates.max_task_drop:g}"

    def columns(self, entry: Entry) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for name, task in entry.tasks.items():
            cells |= {f"tasks.{name}.{column}": getattr(task, column) for column in _COLUMNS}
            cells |= {f"tasks.{name}.difference_{column}": value for column, value in task.difference or ()}
        return cells

    def tables(self, rows: Sequence[Entry]) -> list[text.Table]:
        return [entries.table(rows)] if any(entry.tasks for entry in rows) else []

    def figures(self, entry: Entry) -> dict[str, tuple[float, float | None]]:
        return {name: (task.score, task.stderr) for name, task in entry.tasks.items()}


def _fetch(job: Job) -> TaskDataResult:
    """Fetch a task's datasets, and prove that its prompts can be built from them."""
    from quantmill.evaluate.tasks import data, task_loader, task_scores

    task = Task.model_validate(job.spec.settings["task"])
    definition = index.define(task)
    with job.output() as path, task_loader.explained(task):
        path.mkdir()
        loaded = task_loader.load(task, definition, data.fetching(task, definition, job.spec.settings["commits"], path))
        digest = loaded.digest()
        if not definition.executes:
            task_scores.rehearse(loaded)
    return TaskDataResult(sha256=digest, items=sum(map(len, loaded.chosen.values())), warnings=loaded.warnings)


def _score(job: Job) -> TaskResult:
    """Score a file on an lm-eval task."""
    from quantmill.evaluate.tasks import task_scores
    from quantmill.evaluate.tasks.task_run import open_run

    with open_run(job) as run, job.output() as path:
        score, items = task_scores.run(run.loaded, run.lm)
        Items(items=items).save(path)
        scores = [item.score for item in items if item.score is not None]
        return TaskResult(**dict(run.describe()), **dict(score), item_scores=scores or None)


def _solve(job: Job) -> Run:
    """Let a file write its solutions to a code task. They are not run here."""
    from quantmill.evaluate.tasks.task_run import open_run

    with open_run(job) as run, job.output() as path:
        Items(items=code.solve(run.loaded, run.lm)).save(path)
        return run.describe()


def _execute(job: Job) -> TaskResult:
    """Test a file's solutions in the sandbox."""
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
        metric=index.CODE_METRIC,
        score=fmean(scores),
        stderr=statistics.stderr(scores),
        n=len(scores),
        higher_is_better=True,
        chance=0.0,
        metrics={f"{index.CODE_METRIC},none": fmean(scores)},
        item_scores=scores,
    )


@cache
def _local_items(_data_fingerprint: str, task: str) -> int | None:
    """Count a task's items once for all the files that answer it. The fingerprint changes with its data."""
    return local.count_items(Task.model_validate_json(task))


def _answering_cost(work: Workload) -> Cost:
    task = work.spec.settings["task"]
    written = 2 * task.get("max_tokens", 256) * work.spec.settings["generates"]
    fetched = (data := work.spec.parents["data"]).find(TaskDataResult)
    items = fetched.items if fetched else _local_items(data.fingerprint, Task.model_validate(task).model_dump_json())
    tokens = (items or task.get("limit", _USUAL_ITEMS)) * (_USUAL_ITEM_TOKENS + written)
    passes = tokens / _TOKENS_OF_A_STEP if written else None
    return Cost(0, PYTHON_BYTES + work.loaded_bytes, 5 + work.running_seconds(tokens, passes=passes))


def _header_use(settings: Mapping[str, Any]) -> HeaderUse:
    return HeaderUse.TEMPLATE if settings["task"].get("chat_template") else HeaderUse.TOKENIZER


_PER_TASK = ("model", "variant", "task")
REGISTERED = (
    Tasks(),
    JobKind(
        "task_data",
        ("task",),
        _fetch,
        TaskDataResult,
        lambda _work: Cost(0, TORCH_BYTES, 10),
        outputs=(paths.TASK_DATA,),
        local=True,
    ),
    JobKind(
        "task",
        _PER_TASK,
        _score,
        TaskResult,
        _answering_cost,
        outputs=(paths.TASK_ITEMS,),
        gpu=GpuUse.WHOLE_MODEL,
        reads_header=_header_use,
    ),
    JobKind(
        "solve",
        _PER_TASK,
        _solve,
        Run,
        _answering_cost,
        outputs=(paths.SOLUTIONS,),
        gpu=GpuUse.WHOLE_MODEL,
        reads_header=_header_use,
    ),
    # Each core runs one program, which may take all the memory that the sandbox allows it.
    JobKind(
        "execute",
        _PER_TASK,
        _execute,
        TaskResult,
        lambda work: Cost(0, PYTHON_BYTES + work.cores * PROGRAM_MEMORY_BYTES, 1),
        outputs=(paths.OUTCOMES,),
        most_cores=4,
    ),
)
