"""These tests run projects with safetensors variants, folded GGUFs and quantized sources."""

import gguf
import pytest
import torch
import transformers

from quantmill.config.expansion import Scheme
from quantmill.formats import gguf_header
from quantmill.methods.safetensors.quantizer import Quantizer
from quantmill.model.streamed import StreamedModel
from quantmill.runtimes.llamacpp import tools
from support import items, quantized, tiny
from support.project import QuickProject

TEXT = {"sources": [{"builtin": "code"}], "samples": 8, "length": 64}


@pytest.fixture
def project(tmp_path, pytestconfig):
    config = {"corpora": {"mine": TEXT}, "calibration": "mine", "engine": {"path": pytestconfig.getoption("engine")}}
    return QuickProject(
        tmp_path / "my run", config | {"evaluate": {"divergence": ["mine"], "speed": False, "chat": False}}
    )


def codes(row):
    return [flag["code"] for flag in row["flags"]]


def test_safetensors_variants_are_measured_beside_gguf_ones(project, llama):
    task = {"name": "arc_easy", "data": items.write(project.folder / "items.jsonl", items.choices(8))}
    project.config["models"] = [str(llama)]
    project.config["variants"] = [{"method": "adaptive", "bpw": 14}, {"method": "awq", "format": "gguf", "bits": 8}]
    project.config["evaluate"] |= {
        "speed": {"prompt": 8, "generate": 2, "repetitions": 2},
        "tasks": [task],
        "chat": True,
    }
    project.run()
    reference, adaptive, folded = project.rows.values()
    assert (adaptive["name"], adaptive["format"], adaptive["status"]) == ("adaptive-14bpw", "safetensors", "ok")
    ours, theirs = adaptive["divergence"]["mine"], reference["divergence"]["mine"]
    assert (ours["corpus_sha256"], ours["tokens"]) == (theirs["corpus_sha256"], theirs["tokens"])
    assert 0 < ours["kld"] < 0.01 and ours["engine"]["runtime"] == "transformers"
    assert adaptive["tasks"]["arc_easy"]["difference"]["verdict"] == "no measurable difference"
    assert adaptive["speed"] == adaptive["source_speed"] == []
    assert adaptive["fit"][0]["command"].startswith("vllm serve") and "chat-prompt" not in codes(adaptive)
    assert project.catalog["recommendations"][0]["variant"] != adaptive["name"]
    module = transformers.AutoModelForCausalLM.from_pretrained(project.folder / adaptive["path"])
    assert module(torch.tensor([[1, 2]])).logits.isfinite().all()
    assert (folded["name"], folded["format"]) == ("awq-Q8_0", "gguf") and 0 < folded["divergence"]["mine"]["kld"] < 0.01
    assert "folded" in codes(folded) and "folded" not in codes(adaptive) + codes(reference)
    assert "quantmill.folded" in gguf_header.read(project.folder / folded["path"]).entries
    assert "adaptive-14bpw" in project.command("quantmill", "plan")


@pytest.mark.slow
def test_mxfp4_experts_pass_into_gguf_and_shrink_with_sinq(project, spm, bpe, tmp_path):
    project.config["models"] = [str(quantized.gpt_oss(tmp_path / "oss", bpe))]
    project.config["variants"] = [{"method": "stock", "type": "Q8_0"}, {"method": "sinq", "bits": 3}]
    project.config["variants"].append({"method": "int8", "keep": ["experts", "lm_head"]})
    project.config["evaluate"]["divergence"] = []
    project.run()
    reference, stock, sinq, int8 = project.rows.values()
    assert "quantized-source" in codes(reference) and "larger" not in codes(sinq) and "larger" in codes(int8)
    before, after = (
        {
            t.name: t.data.tobytes()
            for t in gguf.GGUFReader(project.folder / row["path"]).tensors
            if "exps.weight" in t.name
        }
        for row in (reference, stock)
    )
    assert len(before) == stock["tensor_types"]["MXFP4"] == 6 and before == after


def test_fp8_and_compressed_tensors_sources_convert(project, spm, llama, tmp_path):
    scheme = Scheme(method="int8", bits=8, granularity="channel", activations=True)
    Quantizer(StreamedModel(llama), scheme, list(range(40))).quantize(tmp_path / "w8a8")
    project.config["models"] = [str(quantized.to_fp8(tiny.model(tmp_path / "fp8", spm))), str(tmp_path / "w8a8")]
    project.config["variants"], project.config["evaluate"]["divergence"] = [], []
    project.run()
    assert [codes(row) for row in project.catalog["variants"]] == [["quantized-source"]] * 2
    assert all(model["parity"]["logit_error"] < 0.01 for model in project.catalog["models"])


def test_a_gguf_source_goes_to_fewer_bits(project, engine, llama_gguf, tmp_path):
    tools.quantize(engine, llama_gguf, None, "Q6_K", source := tmp_path / "mine.gguf")
    original = source.read_bytes()
    project.config["models"] = [str(source)]
    project.config["variants"] = [
        {"method": "stock", "type": ["Q4_K_M", "Q8_0"]},
        {"method": "tuned", "match": "Q4_K_M"},
    ]
    project.run()
    reference, lower, higher, tuned = project.rows.values()
    assert (reference["model"], reference["type"]) == ("mine", "Q6_K") and "quantized-source" in codes(reference)
    assert "larger" in codes(higher) and higher["divergence"]["mine"]["kld"] < 1e-4 and "larger" not in codes(lower)
    assert tuned["bytes"] <= lower["bytes"] < reference["bytes"] and "unmeasured" not in codes(tuned)
    assert tuned["divergence"]["mine"]["kld"] < lower["divergence"]["mine"]["kld"]
    assert source.read_bytes() == original


def test_a_group_size_that_does_not_divide_is_refused_before_any_job(project, spm, tmp_path):
    source = tiny.model(tmp_path / "odd", spm, intermediate_size=192)
    project.config |= {"models": [str(source)], "variants": [{"method": "gptq", "group_size": 128}]}
    assert "dimension of 192; choose from 64, 32, 16" in project.command("quantmill", "plan", status=1)


def test_with_transformers_as_the_reference_llama_cpp_need_not_know_the_architecture(project, spm, tmp_path):
    source = tiny.model(tmp_path / "helium", spm, "helium", num_hidden_layers=1, pad_token_id=0)
    project.config["corpora"] = {"mine": {"sources": [{"builtin": "generated"}], "samples": 2, "length": 32}}
    project.config |= {
        "models": [{"source": str(source), "reference": "transformers"}],
        "variants": [{"method": "int8"}, {"method": "gptq"}],
    }
    project.config["evaluate"]["speed"] = {"prompt": 8, "generate": 2, "repetitions": 2}
    assert not {job.partition("/")[0] for job in project.run()} & {"convert", "parity", "outline"}
    reference, int8, gptq = project.rows.values()
    assert int8["divergence"]["mine"]["kld"] < gptq["divergence"]["mine"]["kld"] < 0.1
    assert (reference["format"], reference["type"], reference["status"]) == ("safetensors", "BF16", "ok")
    assert (project.folder / reference["path"] / "model.safetensors").is_symlink()
    assert reference["divergence"]["mine"]["engine"]["runtime"] == "transformers"
    assert reference["speed"] == int8["speed"] == []
    assert 0 < int8["divergence"]["mine"]["kld"] < 0.002
    assert {(each["engine"], each["variant"]) for each in project.catalog["recommendations"]} == {("vllm", "int8")}
    project.config["variants"].append({"method": "stock", "type": "Q8_0"})
    assert "its variant Q8_0 (variants[2]) is a GGUF" in project.command("quantmill", "plan", status=1)
