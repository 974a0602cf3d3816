"""What the Snakefile calls: loading the plan, a step's command, and the start and end of a run."""

import os
import shlex
import sys
from base64 import urlsafe_b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from quantmill import files, paths
from quantmill.catalog import writing
from quantmill.config import reading
from quantmill.config.models import Config
from quantmill.errors import QuantmillError
from quantmill.plan import pinning, staleness
from quantmill.plan.graph import Plan
from quantmill.records.jobs import Manifest, Spec
from quantmill.resources import forecast
from quantmill.resources.requests import GPU_STEPS, Cluster
from quantmill.runtimes.llamacpp import provision
from quantmill.system import devices, locks, slurm
from quantmill.workflow.rules import Rules

# `quantmill run` names its config here, because Snakemake's own reader answers a bad file with a traceback.
CONFIG_VARIABLE = "_QUANTMILL_CONFIGFILES"

PYTHON = shlex.quote(sys.executable)


def configfiles(named: Sequence[str | Path], overrides: Mapping[str, Any] | None = None) -> list[Path]:
    """The default config is used only when none is named, so that it never leaks into another."""
    if named:
        return [Path(name).expanduser() for name in named]
    if Path(paths.DEFAULT_CONFIG).exists():
        return [Path(paths.DEFAULT_CONFIG)]
    if overrides:
        return []
    raise QuantmillError(f"there is no {paths.DEFAULT_CONFIG} here; run `quantmill init`, or pass --configfile")


def command(named: Sequence[str], flags: Sequence[str]) -> list[str]:
    """That runs the workflow with these configs, from this process."""
    os.environ[CONFIG_VARIABLE] = "\n".join(str(Path(name).expanduser().absolute()) for name in named)
    words = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(paths.bundled("Snakefile"))]
    if not any(flag.startswith("--workflow-profile") for flag in flags) and not Path("profiles/default").exists():
        words += ["--workflow-profile", str(paths.bundled("profiles/default"))]
    return [*words, *flags]


def make_plan(configs: Sequence[Path], overrides: Mapping[str, Any] | None = None, **how: bool) -> Manifest:
    config = reading.load(configs, overrides)
    lock_path = paths.lock_for(configs[-1] if configs else Path(paths.DEFAULT_CONFIG))
    return Plan(config, pinning.resolve(config, lock_path, **how)).manifest


def load_plan(workflow: Any) -> Rules:
    """The plan for a Snakemake workflow. Bad input ends the run with one message."""
    settings = workflow.config_settings
    named = settings.configfiles or [name for name in os.environ.get(CONFIG_VARIABLE, "").split("\n") if name]
    try:
        if workflow.remote_exec:  # a node has no network, and the config may have been edited while the job waited
            os.environ[locks.NODE_VARIABLE] = "1"
            return Rules(Manifest.load(), workflow)
        plan = Rules(make_plan(configfiles(named, settings.config), settings.config), workflow)
        if "slurm_partition" in plan.profile:
            _check_cluster(plan)
        else:
            _limit_to_workstation(plan)
        if not workflow.output_settings.dryrun:
            locks.claim_directory()
            _drop_stale_records(plan.manifest)
    except (QuantmillError, OSError) as error:
        _refuse(error)
    return plan


def _gpu_types(plan: Rules) -> list[str]:
    return Config.model_validate(plan.manifest.config).evaluate.gpu_types


def _check_cluster(plan: Rules) -> None:
    cluster = plan.machine
    assert isinstance(cluster, Cluster)
    plan.workflow.global_resources["turn"] = 1
    if cluster.nodes is not None:
        slurm.select(cluster.nodes, cluster.partition(False))
    counts = [cluster.most_gpus(kind) for kind in _gpu_types(plan) or [""]]
    if not all(counts) and not plan.workflow.resource_settings.overwrite_resources:
        print(f"The partition {cluster.partition(True)} has no GPUs, so all runs on CPUs", file=sys.stderr)


def _limit_to_workstation(plan: Rules) -> None:
    """Limits that are not given are the machine's. In the default profile they would override a cluster's."""
    workflow, settings = plan.workflow, plan.workflow.resource_settings
    if settings.nodes and settings.cores is None:  # `--jobs` with another executor
        return
    if _gpu_types(plan):
        raise QuantmillError("evaluate.gpu_types: only SLURM can choose a GPU; use profiles/slurm, or remove the key")
    workflow.global_resources["_cores"] = settings.cores = settings.cores or devices.cores()
    if not settings.nodes:
        workflow.global_resources["mem_mb"] = plan.limit("mem_mb") or devices.ram_bytes() // 10**6
        if gpus := len(devices.gpu_ids()):
            workflow.global_resources["gpu"] = min(plan.limit("gpu") or gpus, gpus)


def step(name: str) -> str:
    """The interpreter is filled in when a job runs, so that a new environment does not count as new code."""
    gpus = " --gpus {resources.gpu}" if name in GPU_STEPS else ""
    return f"{{PYTHON}} -P -m quantmill.steps.{name} --threads {{threads}}{gpus} {{params.spec:q}}"


def start(plan: Rules) -> None:
    """A run that cannot fit on the disk ends here."""
    manifest, machine = plan.manifest, plan.machine
    outputs = {str(path) for job in plan.workflow.dag.needrun_jobs() for path in job.output}
    due = [spec for spec in manifest.jobs if spec.link.record in outputs]
    try:
        forecast.check_disk(manifest, due)
        files.sweep(Path(paths.MANIFEST))
        manifest.save()
        if isinstance(machine, Cluster):
            provision.fetch_for_nodes(manifest.engine, gpus=bool(machine.most_gpus()))
        elif not machine.gpus and any(spec.step in GPU_STEPS for spec in due):
            print("No NVIDIA GPU is visible, so the work is done on the CPU", file=sys.stderr)
        _warn_of_memory(plan, due)
    except (QuantmillError, OSError) as error:
        plan.workflow.persistence.unlock()
        _refuse(error)


def _warn_of_memory(plan: Rules, due: Sequence[Spec]) -> None:
    """Snakemake lowers a request to the limit without a word."""
    asked = {spec.step: 0 for spec in due if "model" in spec.key} if plan.limit("mem_mb") else {}
    for spec in (spec for spec in due if spec.step in asked):
        asked[spec.step] = max(asked[spec.step], int(plan.request(spec).resources["mem_mb"] or 0))
    if over := [f"{step} ({size_mb} MB)" for step, size_mb in asked.items() if size_mb > plan.limit("mem_mb")]:
        print(
            f"warning: these may need more than the {plan.limit('mem_mb')} MB allowed, and will run alone: "
            f"{', '.join(over)}; `max_memory` binds the methods that take it",
            file=sys.stderr,
        )


def _refuse(error: Exception) -> NoReturn:
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1)  # Snakemake would add a traceback to any exception, SystemExit included


def finish() -> None:
    if Path(paths.CATALOG_TABLE).exists():
        table = Path(paths.CATALOG_TABLE).read_text(encoding="utf-8")
        print("\n" + table.encode(sys.stdout.encoding, errors="replace").decode(sys.stdout.encoding))
        print(f"The catalog is in {Path(paths.CATALOG_TABLE).parent.absolute()}; open index.html there", flush=True)


def finish_failed(plan: Rules) -> None:
    """Write the catalog of what there is. Without its record, the next run writes it again."""
    try:
        Path(paths.record("catalog")).unlink(missing_ok=True)
        writing.write(plan.manifest)
    except (QuantmillError, OSError) as error:
        print(f"error: cannot write the catalog: {error}", file=sys.stderr)
    else:
        finish()


def _drop_stale_records(manifest: Manifest) -> None:
    """Snakemake notices changed params only through .snakemake, which is lost when results are copied or cleaned.

    Nor does it see that weights have left their cache.
    """
    for link in (spec.link for spec in staleness.due(manifest)):
        tracked = os.path.exists(f".snakemake/metadata/{urlsafe_b64encode(link.record.encode()).decode()}")  # noqa: PTH110
        if link.step == "weights" if link.is_done() else not tracked:
            Path(link.record).unlink(missing_ok=True)
