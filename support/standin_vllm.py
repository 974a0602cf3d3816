"""This stands in for an environment with vLLM, which takes gigabytes. `pytest --vllm DIR` uses a real one instead.

quantmill's own worker runs in it, on an engine that computes with transformers. Like vLLM on a CPU, it has no kernel
for FP8 in blocks, and it refuses joined layers of different types. Its selection of kernels only repeats that.
A file named `fault` in the environment makes it misbehave in the way that the file says.
"""

import dataclasses
import json
import os
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

from support import warm

_ARGUMENTS = ["model", "trust_remote_code", "language_model_only", "max_model_len", "max_num_seqs", "max_logprobs"]
_ARGUMENTS += ["disable_log_stats", "max_num_batched_tokens", "gpu_memory_utilization", "enable_prefix_caching"]
_ARGUMENTS += ["enforce_eager", "kv_cache_memory_bytes", "tensor_parallel_size", "pipeline_parallel_size"]


def environment(folder, version="0.32.0"):
    (folder / "bin").mkdir(parents=True)
    (folder / "version").write_text(version)
    start = shlex.join([str(warm.python()), "-m", __name__, str(folder)])
    (folder / "bin/python").write_text(f'#!/bin/sh\nexec {start} "$@"\n')
    (folder / "bin/python").chmod(0o755)
    return folder


def _quantization(model):
    return json.dumps(json.loads(Path(model, "config.json").read_text()).get("quantization_config"))


def _check_joined_layers(model):
    if "v_proj" in _quantization(model) and "q_proj" not in _quantization(model):
        raise ValueError("Found a different quantization schemes for the shards of qkv_proj")


class Engine:
    def __init__(self, arguments, fault):
        import torch

        from quantmill import loader

        torch.set_num_threads(1)
        _check_joined_layers(arguments.model)
        if '"strategy": "block"' in _quantization(arguments.model):
            raise ValueError("Failed to find a kernel that can implement the ScaledMM linear layer")
        if fault == "memory":
            print("(EngineCore pid=1) torch.OutOfMemoryError: CUDA out of memory", flush=True)
            raise RuntimeError("Engine core initialization failed. See root cause above.")
        self.arguments, self.fault, self.requests = arguments, fault, {}
        self.model = loader.load(Path(arguments.model), dtype="float32", packed=False)
        if fault == "weights":
            self.model.model.norm.weight.data[::2] *= -1

    def collective_rpc(self, function):
        return [function(SimpleNamespace(get_model=lambda: self.model))]

    def add_request(self, name, prompt, sampling):
        assert len(prompt["prompt_token_ids"]) + sampling.max_tokens <= self.arguments.max_model_len
        self.requests[name] = (prompt["prompt_token_ids"], [], sampling)

    def abort_request(self, names):
        for name in names:
            del self.requests[name]

    def has_unfinished_requests(self):
        return bool(self.requests)

    def step(self):
        """Write one token for each request, and answer the latest first."""
        if self.fault in ("crash", "gpu"):
            os.kill(os.getpid(), signal.SIGILL)
        return [self._advance(name, *request) for name, request in reversed(list(self.requests.items()))]

    def _advance(self, name, prompt, written, sampling):
        import torch

        with torch.no_grad():
            rows = self.model(torch.tensor([prompt + written])).logits[0].log_softmax(-1)
        scores = None
        if count := getattr(sampling, "prompt_logprobs", None):
            likeliest = rows[:-1].topk(rows.shape[1] if count < 0 else count).indices
            ids = torch.cat([torch.tensor(prompt[1:])[:, None], likeliest], 1)
            scores = SimpleNamespace(token_ids=ids.ravel().tolist(), logprobs=rows.gather(1, ids).ravel().tolist())
        written.append(int(rows[-1].argmax()))
        ends = [] if getattr(sampling, "ignore_eos", False) else [self.model.config.eos_token_id]
        finish = "stop" if written[-1] in ends else "length" if len(written) == sampling.max_tokens else None
        if finish:
            del self.requests[name]
        answer = SimpleNamespace(token_ids=written[-1:], finish_reason=finish)
        return SimpleNamespace(request_id=name, outputs=[answer], prompt_logprobs=scores, num_cached_tokens=0)


def _select(_worker, arguments, _capability):
    _check_joined_layers(arguments["model"])
    return ["StandInKernel"]


def main():
    from quantmill.runtimes.vllm import worker

    folder, program = map(Path, sys.argv[1:])
    if program.name == "survey.py":
        print(json.dumps(["stand-in", {"vllm": (folder / "version").read_text()}]))
        return
    fault = (folder / "fault").read_text() if (folder / "fault").exists() else None
    device = {"device": "", "gpu": "cuda"}.get(fault, "cpu")
    sys.modules |= {
        "vllm": SimpleNamespace(
            EngineArgs=dataclasses.make_dataclass("EngineArgs", [(name, object, None) for name in _ARGUMENTS]),
            LLMEngine=SimpleNamespace(from_engine_args=lambda arguments, _context: Engine(arguments, fault)),
            SamplingParams=SimpleNamespace,
        ),
        "vllm.platforms": SimpleNamespace(current_platform=SimpleNamespace(device_type=device)),
        "vllm.usage.usage_lib": SimpleNamespace(UsageContext=SimpleNamespace(OPENAI_API_SERVER=None)),
        "vllm.sampling_params": SimpleNamespace(RequestOutputKind=SimpleNamespace(FINAL_ONLY=None, DELTA=None)),
    }
    worker.Worker.select = _select
    worker.main()


if __name__ == "__main__":
    main()
