"""Projects as earlier releases left them. Never make their archives again with later code.

Release 1 is commit a1600c3. Its archive holds a tiny random model, three configs with their locks, and the results of
`config.yaml`, which uses every method and measurement. It leaves out the logs and the chart library, and its one
absolute link is relative.

Release 2 is commit ba7b1c3. Its project has the same model, and has uploaded every variant and deleted it from the
disk. The folder `hub` has what the stand-in Hub then held, by repository and commit.
"""

import json
import tarfile
from pathlib import Path

from quantmill import files
from quantmill.jobs.harness import Job
from quantmill.records import integrity
from quantmill.records.headers import HeaderResult
from quantmill.workflow import lifecycle
from support.project import ROOT


def unpack(folder, number=1):
    with tarfile.open(ROOT / f"tests/compatibility/release-{number}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def fill_hub(hub, folder):
    """Give a stand-in Hub the repositories of release 2's project."""
    hub.heads |= json.loads((folder / "hub/heads.json").read_text())
    for commit in folder.glob("hub/*/*/*"):
        held = {str(path.relative_to(commit)): path.read_bytes() for path in commit.rglob("*") if path.is_file()}
        hub.commits["/".join(commit.parts[-3:-1]), commit.name] = held


def finished():
    """Fill the current folder with a project in which nothing is due, by recording release 1's results as today's."""
    unpack(Path())
    manifest = lifecycle.make_plan([Path("config.yaml")])
    for spec in manifest.jobs:
        if spec.step == "header":
            hashes = integrity.hashes(spec.parents["file"])
            result = HeaderResult(bytes=files.size_bytes(spec.parents["file"].artifact), sha256="", hashes=hashes)
        else:
            result = spec.kind.result.model_validate(json.loads(Path(spec.link.record).read_text())["result"])
        if spec.step == "catalog":
            manifest.save()
            result = spec.kind.run(Job(spec, 1))
        spec.save(result, integrity.hashes(spec.link), manifest.parents_of(spec))
    return manifest
