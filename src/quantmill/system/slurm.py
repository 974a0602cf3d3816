"""This module reads the sizes of a SLURM cluster's nodes, so that no job asks for more and waits forever.

It also gives a job on a node the node's own disk for its scratch files.
"""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from quantmill import files, paths
from quantmill.errors import QuantmillError, one_line, suggestion
from quantmill.system import locks

_log = logging.getLogger(__name__)


class Node(NamedTuple):
    partition: str
    is_default: bool
    cores: int
    memory_mb: int
    minutes: int | None  # This is the longest that a job may run.
    gpus: dict[str, int]  # This counts the GPUs of each type, which is "" where the cluster names none.


def nodes(*, needed: bool) -> list[Node] | None:
    """Return each kind of node. Without a cluster, this is an error if they are `needed`, and otherwise None."""
    try:
        done = subprocess.run(["sinfo", "-h", "--exact", "-o", "%P|%c|%m|%l|%G"], capture_output=True, text=True)
    except OSError as error:
        problem = one_line(error)
    else:
        if not done.returncode:
            return [parse(line) for line in done.stdout.splitlines()]
        problem = " ".join(done.stderr.split())
    if needed:
        raise QuantmillError(f"sinfo failed ({problem}); run on a host that can submit jobs to SLURM")
    print("No SLURM answers here, so requests are not held to its nodes' sizes", file=sys.stderr)
    return None


def parse(line: str) -> Node:
    partition, cores, memory_mb, limit, resources = line.split("|")
    minutes = None
    if clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit):
        days, hours, minutes = (int(part or 0) for part in clock.groups())
        minutes += 60 * (24 * days + hours)
    gpus = re.findall(r"(?:^|,)gpu:(?:([^:,()]+):)?(\d+)(?=$|[,(])", resources)
    sizes = [int(figure.rstrip("+")) for figure in (cores, memory_mb)]
    return Node(
        partition.rstrip("*"), partition.endswith("*"), sizes[0], sizes[1], minutes, {k: int(n) for k, n in gpus}
    )


def select(known: list[Node], partitions: str | None, gpu_type: str | None = None) -> list[Node]:
    """Return the nodes of a comma-separated list of partitions, or of the default partition."""
    names = partitions.split(",") if partitions else [node.partition for node in known if node.is_default]
    offered = list(dict.fromkeys(node.partition for node in known))
    for name in names or [""]:
        if name not in offered:
            raise QuantmillError(
                f'the profile\'s partition "{name}" is not on this cluster; {suggestion(name, offered)}'
            )
    found = [node for node in known if node.partition in names]
    kinds = sorted({kind for node in found for kind in node.gpus if kind})
    if gpu_type and gpu_type not in kinds:
        fix = suggestion(gpu_type, kinds) if kinds else "it names no types of GPU, so ask for none"
        raise QuantmillError(
            f'evaluate.gpu_types or the profile: the partition {",".join(names)} has no "{gpu_type}"; {fix}'
        )
    return [node for node in found if not gpu_type or gpu_type in node.gpus]


def note_scratch(needed_mb: Mapping[str, int]) -> None:
    """Tell the nodes the most scratch space that each job may take, by its fingerprint."""
    files.write_text(Path(paths.SCRATCH_NEEDS), json.dumps(needed_mb))


@contextmanager
def node_disk(fingerprint: str) -> Iterator[None]:
    """On a node, point `files.local_scratch` to TMPDIR, unless that is too small or would take the job's memory."""
    needs = Path(paths.SCRATCH_NEEDS)
    needed_mb = json.loads(needs.read_bytes()).get(fingerprint) if locks.on_node() and needs.exists() else None
    if needed_mb is None:
        yield
        return
    top = Path(tempfile.gettempdir()).resolve()
    if _is_memory(top) or shutil.disk_usage(top).free < needed_mb * 2**20:
        _log.info("Scratch files stay beside the results, as %s has no %s MB of disk.", top, needed_mb)
        yield
        return
    with tempfile.TemporaryDirectory(prefix="quantmill-") as folder:
        _log.info("Scratch files go to %s.", folder)
        os.environ[files.SCRATCH_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[files.SCRATCH_VARIABLE]


def _is_memory(folder: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[above] for above in (folder, *folder.parents) if above in kinds), "") in ("tmpfs", "ramfs")
