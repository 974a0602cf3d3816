"""A plan keeps `max_memory` or refuses it, by the calculation that the job checks itself with."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from quantmill.backends import placement
from quantmill.config.sizes import parse_bytes
from quantmill.errors import QuantmillError
from quantmill.resources import requests
from quantmill.resources.workloads import Workloads
from quantmill.system import devices
from quantmill.system.machine import this_machine
from quantmill.workflow import lifecycle

# Its multi-token prediction layer has embeddings and a head of its own, which no job holds as part of a block.
EXPERTS = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 150_000,
    "max_position_embeddings": 8192,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "num_nextn_predict_layers": 1,
}
ENTRIES = [
    {"method": "tuned", "match": "Q4_K_M"},
    {"method": "gptq", "keep": []},
    {"method": "sinq"},
    {"method": "adaptive", "bpw": 6},
    {"method": "awq", "format": "gguf"},
]


@pytest.fixture
def plan(here):
    """Return a function that plans one variant, and gives the estimate and the request of each job that makes it."""

    def plan(entry, steps=None, **changes):
        (folder := here / "model").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(EXPERTS | changes))
        (folder / "tokenizer.json").write_text("{}")
        save_file({"one": np.zeros(1)}, folder / "model.safetensors")
        manifest = lifecycle.make_plan([], {"models": [str(folder)], "variants": [entry]})
        workloads, row = Workloads(manifest), manifest.rows[-1]
        jobs = [
            job for job in manifest.jobs if (job.step in steps if steps else job.link in (row.file, row.statistics))
        ]
        estimates = [job.kind.cost(workloads.of(job, 2, gpu=False)).memory_bytes for job in jobs]
        return estimates, [requests.memory_bytes(workloads, job, 2, gpu=False) for job in jobs]

    return plan


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["method"])
def test_a_limit_is_refused_with_the_least_that_holds(plan, entry):
    with pytest.raises(QuantmillError, match=r"variants\[0\]\.max_memory: .* needs at least") as caught:
        plan(entry | {"max_memory": "2GB"})
    least = re.search(r"[\d.]+ GB", str(caught.value))[0]
    estimates, asked = plan(entry | {"max_memory": least})
    assert parse_bytes(least) - 10**8 < max(estimates) <= max(asked) <= parse_bytes(least) < 40 * 10**9
    assert max(plan(entry)[1]) > parse_bytes(least)
    with pytest.raises(QuantmillError, match=f"at least {least}"):
        plan(entry | {"max_memory": parse_bytes(least) - 10**8})


def test_a_prediction_layer_takes_no_memory_in_the_walk(plan):
    assert plan(ENTRIES[0]) == plan(ENTRIES[0], num_nextn_predict_layers=0)


def test_the_limit_of_an_unknown_architecture_is_left_to_the_job(plan):
    assert max(plan(ENTRIES[0] | {"max_memory": "1GB"}, model_type="novel")[1]) == 10**9


@pytest.mark.parametrize("variable", [devices.MEMORY_VARIABLE, "SLURM_MEM_PER_NODE"])
def test_float32_is_chosen_and_planned_by_the_memory_of_the_run(plan, monkeypatch, variable):
    small = {"num_hidden_layers": 1, "hidden_size": 256, "n_routed_experts": 8, "num_nextn_predict_layers": 0}
    found = []
    for limit_mb in (2000, 500):
        monkeypatch.setenv(variable, str(limit_mb))
        found.append(
            (placement.runs_in_float32(10**8, this_machine()), *plan({"method": "int8"}, ["reload"], **small)[0])
        )
    (roomy, wide_bytes), (tight, narrow_bytes) = found
    assert roomy and not tight and 1.8e8 < wide_bytes - narrow_bytes < 2.2e8
