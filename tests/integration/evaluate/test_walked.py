"""A model that is too large to load is run one block at a time, and gives what it gives when loaded."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from quantmill import loader
from quantmill.config.expansion import Scheme
from quantmill.errors import QuantmillError
from quantmill.evaluate import completion, likelihood, parity
from quantmill.methods.safetensors.quantizer import Quantizer
from quantmill.model.streamed import StreamedModel
from quantmill.quant import precision
from quantmill.runtimes.runtime import CacheSize
from quantmill.runtimes.transformers import walked, whole_model
from quantmill.runtimes.transformers.runtime import TransformersRuntime
from quantmill.system import devices
from support import items, strict_device, tiny
from support.project import QuickProject, small_config

WINDOWS = np.random.default_rng(0).integers(3, 200, (5, 40)).tolist()
KINDS = {
    "gemma2": {"sliding_window": 16, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 1.0},
    "qwen3_next": tiny.HYBRID,
}


def logits(runtime, windows=WINDOWS):
    return np.concatenate(list(runtime.logits_at([(window, np.arange(len(window))) for window in windows])))


def error(one, other):
    return parity.logit_errors(one, other).max()


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_likelihoods_are_those_of_the_loaded_model(spm, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(walked, "BATCH_TOKENS", 128)
    monkeypatch.setattr(walked, "PASS_TOKENS", 256)
    source = tiny.model(tmp_path / kind, spm, kind, **KINDS[kind])
    module = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", attn_implementation="eager")
    runtimes = TransformersRuntime(module), walked.WalkedRuntime(source)
    assert error(*map(logits, runtimes)) < 1e-3 and runtimes[0].end_tokens() == runtimes[1].end_tokens()

    endings = ([5], [6], [5, 6, 7])
    requests = [
        likelihood.LikelihoodRequest(w[: 9 * n] + end, len(end)) for n, w in enumerate(WINDOWS, 1) for end in endings
    ]
    loaded, found = (dict(likelihood.score(runtime, requests, CacheSize(64, 4))) for runtime in runtimes)
    assert all(found[index].log_prob == pytest.approx(loaded[index].log_prob, abs=1e-3) for index in range(15))


@pytest.mark.parametrize("method", ["int8", "fp8"])
def test_activations_are_quantized_as_in_transformers(spm, tmp_path, method):
    source = tiny.roughen(tiny.model(tmp_path / "source", spm, num_hidden_layers=1))
    scheme = Scheme(method=method, bits=8, granularity="channel", activations=True)
    Quantizer(StreamedModel(source), scheme, WINDOWS[0]).quantize(made := tmp_path / "made")
    expected, runtime = logits(TransformersRuntime(loader.load(made, dtype="float32"))), walked.WalkedRuntime(made)
    without = parity.typical(parity.logit_errors(expected, logits(runtime)))
    runtime.quantize_activations()
    assert parity.typical(parity.logit_errors(expected, logits(runtime))) < without / 5


@strict_device.WITHOUT_GPU
def test_a_gpu_holds_one_block_and_reads_each_once(spm, tmp_path, monkeypatch):
    source = tiny.model(tmp_path / "deep", spm, num_hidden_layers=24)
    expected, size_bytes, loads = (
        logits(walked.WalkedRuntime(source)),
        (source / "model.safetensors").stat().st_size,
        [],
    )
    load = StreamedModel._load
    monkeypatch.setattr(StreamedModel, "_load", lambda model, part: (loads.append(part), load(model, part)))
    with strict_device.attached(memory_bytes=int(0.8 * size_bytes)) as usage:
        runtime = walked.WalkedRuntime(source)
        assert runtime.model.device == strict_device.NAME and error(expected, logits(runtime)) < 1e-3
    assert usage.peak_bytes < size_bytes / 2 and loads.count("model.layers.7") == 1


@pytest.mark.parametrize("device", tiny.DEVICES[1:])
def test_a_loaded_model_answers_on_a_gpu(llama, device):
    prompts = [completion.Prompt(window[: 8 + index], 3) for index, window in enumerate(WINDOWS[:2])]
    on_cpu = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype="float32")
    module, size = loader.load(llama, dtype="float32"), completion.cache_size_for(prompts)
    expected, found = (dict(completion.complete(TransformersRuntime(m), prompts, size, ())) for m in (on_cpu, module))
    assert module.device.type == device and found == expected


def test_gpus_are_shared_out_by_the_unpacked_size(monkeypatch):
    config = transformers.LlamaConfig(num_hidden_layers=32)  # It takes 13.5 GB in 16 bits.
    monkeypatch.setattr(precision, "usual_device", lambda: "cuda")
    monkeypatch.setattr(precision, "free_bytes", lambda _device, _index: 10**10)

    def places(gpus, ram_bytes):
        monkeypatch.setattr(precision, "count", lambda _device: gpus)
        monkeypatch.setattr(devices, "ram_bytes", lambda: ram_bytes)
        return set(whole_model.device_map(partial(transformers.LlamaForCausalLM, config), torch.bfloat16).values())

    assert places(2, 10**10) == {0, 1} and places(1, 10**10) == {0, "cpu"}
    with pytest.raises(QuantmillError, match="does not fit in the GPUs and the memory together"):
        places(1, 10**9)


def test_a_walk_refuses_to_generate(llama):
    with pytest.raises(QuantmillError, match="cannot generate; give the job more"):
        list(completion.complete(walked.WalkedRuntime(llama), [completion.Prompt([1], 2)], CacheSize(8, 2), ()))


def test_a_run_neither_loads_nor_decodes_a_model_that_is_too_large(llama, tmp_path, pytestconfig):
    config = small_config({}, [{"method": "rtn", "bits": 8}, {"method": "stock", "type": "Q6_K"}])
    config |= {
        "models": [{"source": str(llama), "stand_in": "q8_0"}],
        "engine": {"path": pytestconfig.getoption("engine")},
    }
    config["corpora"]["calibration"] = {"sources": [{"builtin": "generated"}], "samples": 2, "length": 32}
    project = QuickProject(tmp_path / "run", config, {"SLURM_MEM_PER_NODE": "2"})
    project.run()
    reference, _, stock = project.rows.values()
    assert "one block at a time" in reference["divergence"]["text"]["engine"]["origin"]
    assert 0 < stock["divergence"]["text"]["kld"] < 0.01
    for job in ("corpus", "imatrix"):
        assert "@stand-in.gguf" in next(project.folder.glob(f"results/logs/{job}/*/calibration.log")).read_text()

    task = {"name": "arc_easy", "data": items.write(project.folder / "items.jsonl", items.choices(4))}
    config["evaluate"] |= {"speed": {"prompt": 8, "generate": 2, "repetitions": 2}, "tasks": [task], "chat": True}
    del config["variants"][1]
    project.run()
    reference, rtn = project.rows.values()
    assert (reference["status"], reference["speed"], reference["tasks"], reference["chat"]) == ("ok", [], {}, None)
    assert rtn["status"] == "ok" and 0 < rtn["divergence"]["text"]["kld"] < 0.01
    assert "one block at a time" in rtn["divergence"]["text"]["engine"]["origin"] and rtn["tasks"]["arc_easy"]["n"] == 4
    assert not rtn["speed"]
    assert rtn["chat"] == {"has_template": True, "prompt_problem": None, "stop_problem": None, "samples": []}
