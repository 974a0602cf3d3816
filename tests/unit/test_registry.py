"""Every registered entry is complete, and planning needs no torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from quantmill.records.steps import job_kinds
from quantmill.resources.workloads import Workloads
from quantmill.workflow import lifecycle
from support import adapters, release, tiny
from support.project import BIN, ROOT
from support.shapes import described

SLURM_PROFILE = ROOT / "profiles/slurm"


@pytest.fixture
def configs(here):
    """Return config files that together plan nearly every kind of job."""
    release.unpack(here)
    adapters.described(here / "lora", described(here / "later", 2, 1024))
    tiny.edit_json(here / "later/config.json", vision_config={"hidden_size": 64})
    (here / "later/preprocessor_config.json").write_text("{}")
    later = {
        "models": [{"source": "./lora", "scatter": 2, "projectors": "F16", "calibration_images": 4}],
        "evaluate": {"assistant": True, "images": 2},
    }
    later["variants"] = [{"method": "tuned", "bpw": 4}, {"method": "stock", "type": "Q4_0", "imatrix": "shared"}]
    later["evaluate"]["speculative"] = [{"draft": "lora", "models": "lora"}]
    later["models"].append({"source": "./later", "reference": "transformers", "variants": [{"method": "nvfp4"}]})
    tiny.edit_json(here / "later/config.json", model_type="mixtral", num_local_experts=4, num_experts_per_tok=2)
    tiny.edit_json(here / "later/config.json", intermediate_size=1408)
    later["variants"].append({"method": "stock", "type": "Q4_0", "prune_experts": 0.25})
    later["variants"].append({"method": "tuned", "size": "1GB", "prune_if_better": 0.25, "pad": True})
    later["variants"].append({"method": "tuned", "format": "mlx", "bpw": 4.5})
    later["variants"].append({"method": "tuned", "kld": 0.1, "effort": "high"})
    later |= {"vllm": True, "gates": {"require": True}}
    Path("later.yaml").write_text(json.dumps(later))
    return ["config.yaml", "gguf-source.yaml", "later.yaml"]


@pytest.fixture
def manifests(configs):
    return [lifecycle.make_plan([Path(name)]) for name in configs]


def test_every_job_has_a_cost(manifests):
    kinds = set()
    for manifest in manifests:
        for spec in manifest.jobs:
            cost = spec.kind.cost(Workloads(manifest).of(spec, 2, gpu=False))
            assert cost.memory_bytes > 0 and cost.seconds > 0, spec.step
            kinds.add(spec.step)
    # A cluster builds engines. test_week.py, test_custom.py, test_rivals.py and test_choices.py plan the others.
    elsewhere = {"build", "gpu_check", "revision", "upload", "restore", "publish", "given_imatrix"}
    elsewhere |= {"existing_checkpoint", "existing_mlx", "size", "reference_walk"}
    assert kinds == {kind.name for kind in job_kinds().values() if not kind.retired} - elsewhere


def test_each_rule_names_the_inputs_and_outputs_of_its_kind(configs, manifests):
    for config, manifest in zip(configs, manifests, strict=True):
        command = [BIN / "quantmill", "run", "-n", "--forceall", "--configfile", config, "--profile", SLURM_PROFILE]
        listing = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        assert "This was a dry-run" in listing and "does not name its input" not in listing, listing
        fields = (line.strip().partition(": ") for line in listing.splitlines())
        declared = {name for field, _, names in fields if field == "output" for name in names.split(", ")}
        planned = {name for spec in manifest.jobs for name in spec.link.outputs}
        assert {
            name for name in declared if "/build/" not in name and "/gpu_check/" not in name
        } == planned  # The cluster adds the builds.


def test_planning_imports_no_heavy_library(configs):
    script = """if True:
        import sys, pathlib, quantmill.cli
        from quantmill.workflow import lifecycle
        lifecycle.make_plan([pathlib.Path("config.yaml")])
        print(*{"torch", "transformers", "datasets", "lm_eval"} & sys.modules.keys())"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
