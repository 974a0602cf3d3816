"""This tests how concurrent jobs share a workstation's GPUs."""

import json
import os
import subprocess
import sys

from quantmill.jobs import gpu_check


def test_concurrent_jobs_get_distinct_gpus(here):
    """The jobs go through the real harness, with a stand-in for nvidia-smi."""
    (here / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-a\\nGPU-b\\nGPU-c\\n'")
    (here / "nvidia-smi").chmod(0o755)
    script = """if True:
        import os
        import dataclasses, sys
        from quantmill.records.steps import job_kinds
        from quantmill.jobs.harness import main
        from quantmill.records.results import CatalogResult
        def run(job):
            print(os.environ["CUDA_VISIBLE_DEVICES"], file=sys.stderr)
            return CatalogResult(rows=len(input()))
        job_kinds()["parity"] = dataclasses.replace(job_kinds()["parity"], run=run)
        main()"""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env[gpu_check.DONE_VARIABLE] = "1"

    def start(model, gpus):
        spec = json.dumps({"step": "parity", "version": 1, "key": {"model": model}, "settings": {}, "parents": {}})
        command = [sys.executable, "-c", script, "--gpus", str(gpus), spec]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=env | {"PATH": f"{here}:{env['PATH']}"}, **pipes)

    with start("one", 1) as one, start("two", 2) as two:
        first, second = (set(job.stderr.readline().strip().split(",")) for job in (one, two))
        assert (len(first), first | second) == (1, {"GPU-a", "GPU-b", "GPU-c"})
        with start("three", 2) as three:
            two.communicate("done\n")
            assert set(three.communicate("done\n")[1].strip().split(",")) == second
        one.communicate("done\n")
