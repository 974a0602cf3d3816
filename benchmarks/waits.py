"""Time `plan`, an idle `run` and `publish` in CPU seconds, on a finished project of many tiny variants.

python -m benchmarks.waits WORK_DIR [--models 30]

One variant is really made and measured. The others get copies of its files and results.
"""

import argparse
import os
import resource
import shutil
from pathlib import Path

from quantmill import files
from quantmill.jobs import harness
from quantmill.records import integrity
from quantmill.records.jobs import Manifest
from quantmill.workflow import lifecycle
from support import standin_hub, tiny
from support.project import Project, small_config
from support.publishing import TOKEN

TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"]
COMMANDS = ("plan", "run", "publish")


def multiply(small: Project, folder: Path, models: int) -> Project:
    """Return a finished project that has every type of many models."""
    os.chdir(small.folder)
    done = {spec.step: (spec.link.load(spec.kind.result), spec.link.artifacts) for spec in Manifest.load().jobs}
    config = small.config | {"variants": [{"method": "stock", "type": TYPES}]}
    config["models"] = [{"source": small.config["models"][0], "name": f"model{index}"} for index in range(models)]
    large = Project(folder, config, small.env)
    os.chdir(folder)
    manifest = lifecycle.make_plan([], config)
    manifest.save()
    for spec in manifest.jobs:
        if spec.kind.after_all or spec.step == "release":
            harness.run(harness.Job(spec, 1))
            continue
        result, artifacts = done[spec.step]
        for source, target in zip(artifacts, spec.link.artifacts, strict=True):
            files.copy(small.folder / source, target)
        spec.save(result, integrity.hashes(spec.link), spec.parents.values())
    shutil.copy("config/config.lock.json", "my config.lock.json")
    large.run()  # Each copy still needs its own header.
    return large


def cpu_seconds(project: Project, *words: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    project.command("quantmill", *words)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", type=int, default=30)
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    (work / "tokenizer").mkdir(parents=True)
    tiny.model(work / "tiny", tiny.sentencepiece_tokenizer(work / "tokenizer"), num_hidden_layers=1)
    config = small_config(work / "tiny", [{"method": "stock", "type": "Q4_K_M"}], publish={"owner": "me"})
    with standin_hub.serve(writer=TOKEN) as hub:
        environment = hub.environment(work) | {"HF_TOKEN": TOKEN}
        Project(work / "small", config, environment).run()
        small = Project(work / "small", config, environment)
        for project in (small, multiply(small, work / "large", arguments.models)):
            timed = {command: round(cpu_seconds(project, *command.split()), 1) for command in COMMANDS}
            print(len(project.catalog["variants"]), "rows:", timed, flush=True)


if __name__ == "__main__":
    main()
