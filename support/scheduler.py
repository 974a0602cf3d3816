"""`python -m support.scheduler` does what `quantmill run` does, without Snakemake. It is for a warm interpreter.

It follows the Snakefile: it loads the plan, starts the run, runs each due job in a fork, and finishes. As Snakemake
does, it deletes a job's outputs before the job and after a failure, and goes on with the jobs that do not need them.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import torch

from quantmill import files
from quantmill.jobs import harness
from quantmill.workflow import lifecycle
from support import warm


class _Snakemake:
    """This stands in for `snakemake_api.Snakemake`, on a workstation."""

    on_node = submits_jobs = is_dry_run = overrides_resources = moves_paths = False
    default_resources = overrides = {}
    log_handler = module_config = None
    deployment = frozenset()

    def __init__(self, flags):
        self.configfiles, self.forced = [flags.configfile], set(flags.forcerun)
        self.given_limits, self.cores = (flags.cores, None), flags.cores
        self.limits, self.due = {"_cores": flags.cores}, []
        self.limit, self.set_limit = self.limits.get, self.limits.__setitem__

    def outputs_to_make(self):
        return {path for spec in self.due for path in spec.link.outputs}

    def pace(self, pacer):
        self.admits = lambda job: pacer.admit([job.record], [])

    def admits(self, job):
        return True

    def spare(self, outputs):
        self.spared = outputs

    def before_changes(self, prepare):
        prepare()

    def around_jobs(self, run):
        self.run = run

    def keep_local(self, kinds):
        pass

    def set_cores(self, cores):
        pass

    def unlock(self):
        pass


def _until(manifest, due, kinds):
    """Return the due jobs of these kinds, and those that they wait for."""
    wanted = {spec.link.fingerprint for spec in due if spec.step in kinds}
    for spec in reversed(due):
        if spec.link.fingerprint in wanted:
            wanted |= {parent.fingerprint for parent in manifest.parents_of(spec)}
    return [spec for spec in due if spec.link.fingerprint in wanted]


def _clear(job, spared):
    for path in map(Path, job.outputs):
        if str(path) not in spared:
            files.remove(path)
        path.parent.mkdir(parents=True, exist_ok=True)


def _work(spec, request):
    torch.set_num_threads(request.threads)
    gpus = request.resources.get("gpu") or 0
    sys.argv[1:] = ["--threads", str(request.threads), "--gpus", str(gpus), spec.to_json()]
    harness.main()


def _run_jobs(plan, due):
    missing = set()
    for spec in due:
        if not missing.isdisjoint(parent.fingerprint for parent in plan.assessment.awaited(plan.manifest, spec)):
            missing.add(spec.link.fingerprint)
            continue
        if not plan.snakemake.admits(spec.link):
            missing.add(spec.link.fingerprint)
            continue
        _clear(spec.link, plan.snakemake.spared)
        if warm.call(partial(_work, spec, plan.request(spec))) or not all(map(os.path.lexists, spec.link.outputs)):
            _clear(spec.link, plan.snakemake.spared)
            missing.add(spec.link.fingerprint)
    return not missing


def main():
    parser = argparse.ArgumentParser(description="For any other flag of Snakemake's, use a real Project.")
    parser.add_argument("--configfile")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--until", nargs="+")
    parser.add_argument("--forcerun", nargs="+", default=[])
    flags = parser.parse_args()
    lifecycle.Snakemake = _Snakemake
    plan = lifecycle.load_plan(flags)
    due = plan.assessment.due
    plan.snakemake.due = due = _until(plan.manifest, due, flags.until) if flags.until else due
    if not due:
        print("Nothing to be done")
        return
    if not plan.snakemake.run(partial(_run_jobs, plan, due)):
        sys.exit(1)


if __name__ == "__main__":
    main()
