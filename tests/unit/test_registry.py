"""Every registered entry is complete, and planning needs no torch."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from quantmill.jobs.job_kind import JobKind
from quantmill.records.steps import job_kinds
from quantmill.resources.workloads import Workloads
from quantmill.workflow import lifecycle
from support import adapters, release, tiny
from support.project import ROOT
from support.shapes import described

RULES = {
    found[1]: text
    for path in (ROOT / "workflow/rules").glob("*.smk")
    for text in re.split(r"(?m)^rule ", path.read_text())
    if (found := re.search(r'step\("(\w+)"\)', text))
}


@pytest.fixture
def manifests(here):
    release.unpack(here)
    released = [lifecycle.make_plan([Path(name)]) for name in ("config.yaml", "gguf-source.yaml")]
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
    later["vllm"] = True
    (path := Path("later.yaml")).write_text(json.dumps(later))
    return [*released, lifecycle.make_plan([path])]


def test_a_job_kind_without_a_cost_is_refused():
    with pytest.raises(TypeError, match="cost"):
        JobKind("new", (), print, dict)


def test_every_job_has_a_cost(manifests):
    kinds = set()
    for manifest in manifests:
        for spec in manifest.jobs:
            cost = spec.kind.cost(Workloads(manifest).of(spec, 2, gpu=False))
            assert cost.memory_bytes > 0 and cost.seconds > 0, spec.step
            kinds.add(spec.step)
    # A cluster builds engines, and test_week.py, test_headers.py and test_custom.py plan and run the others.
    elsewhere = {"build", "revision", "header", "upload", "restore", "publish", "given_imatrix"}
    assert kinds == job_kinds().keys() - elsewhere


def test_each_rule_names_the_inputs_and_outputs_of_its_kind(manifests):
    """A kind without a rule of its own gets one that is made from its parents and its outputs."""
    for spec in (spec for manifest in manifests for spec in manifest.jobs if spec.step in RULES):
        rule = RULES[spec.step]
        named = set(re.findall(rf'(\w+)=plan.input\("{spec.step}", "\1"\)', rule))
        assert {role.rstrip("_0123456789") for role in spec.parents} <= named, spec.step
        assert ("localrule: True" in rule) == spec.kind.local, spec.step
        declared = [getattr(lifecycle.paths, name) for name in re.findall(r"paths\.(\w+)", rule)]
        assert spec.kind.outputs * (not spec.kind.editable) in (tuple(declared), *declared), spec.step


def test_planning_imports_no_heavy_library(manifests):
    script = """if True:
        import sys, pathlib, quantmill.cli
        from quantmill.workflow import lifecycle
        lifecycle.make_plan([pathlib.Path("config.yaml")])
        print(*{"torch", "transformers", "datasets", "lm_eval"} & sys.modules.keys())"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
