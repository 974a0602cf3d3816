"""Engines that differ from the default one."""

import pytest

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.methods import stock
from quantmill.runtimes.llamacpp import bench, conda, tools
from support import standin_hub, tiny
from support.project import QuickProject, engine_for, mirror_engine, replace, small_config


def wrapped(engine, target, tool, script):
    """`real` in the script is the program itself."""
    replace(
        mirror_engine(engine, target) / "bin" / tool,
        f'#!/bin/sh\nreal() {{ "{engine.layout.tools / tool}" "$@"; }}\n{script}\n',
    )
    return target


def without(flag):
    return f'case "$*" in *{flag}*) echo invalid argument >&2; exit 1;; esac\nreal "$@" 2>&1 | grep -v -e {flag}'


def test_a_missing_flag_is_refused_before_the_weights_are_fetched(engine, tmp_path, llama):
    path = wrapped(engine, tmp_path / "e", "llama-imatrix", without("--parse-special"))
    config = small_config("org/tiny", [{"method": "stock", "type": "Q4_K_M"}], engine={"path": str(path)})
    with standin_hub.serve() as hub:
        hub.push("org/tiny", {file.name: file.read_bytes() for file in llama.iterdir()})
        project = QuickProject(tmp_path / "run", config, hub.environment(tmp_path))
        project.run(status=1)
        assert not hub.fetched(".safetensors")
    assert "llama-imatrix of llama.cpp" in project.output and "has no --parse-special" in project.output


def test_a_flag_that_few_jobs_need_is_named_when_one_does(engine, tmp_path, llama_gguf):
    other = engine_for(path=str(wrapped(engine, tmp_path / "e", "llama-quantize", without("--override-kv"))))
    tools.quantize(other, llama_gguf, None, "Q8_0", tmp_path / "q.gguf")
    with pytest.raises(QuantmillError, match="has no --override-kv"):
        tools.quantize(other, llama_gguf, None, "F16", tmp_path / "q.gguf", pins={"output.weight": "BF16"})


def test_another_format_of_matrix_is_refused(engine, tmp_path, llama_gguf):
    other = engine_for(path=str(wrapped(engine, tmp_path / "e", "llama-imatrix", 'real "$@" --output-format dat')))
    with pytest.raises(QuantmillError, match="does not write its matrix as a GGUF"):
        stock.importance_matrix(other, llama_gguf, tiny.windows(), 1, tmp_path / "m.gguf")


def test_another_format_of_speeds_is_refused(engine, tmp_path, llama_gguf):
    other = engine_for(path=str(wrapped(engine, tmp_path / "e", "llama-bench", 'real "$@" | sed s/avg_ts/mean/')))
    with pytest.raises(QuantmillError, match="prints no JSON with avg_ts"):
        bench.run(other, llama_gguf, None, prompt=8, generate=2, depth=0, repetitions=2)


@pytest.mark.slow
def test_a_later_build_works_with_another_converter(engine, tmp_path, llama):
    prefix = files.cache_dir() / "engines" / "test-b9222"
    if not (prefix / "bin/llama-bench").exists():
        conda.install(prefix, {"channels": ["conda-forge"], "dependencies": ["llama.cpp ==9222 cpu*"]}, cuda=False)
    with pytest.raises(QuantmillError, match=r"name one with engine\.converter"):
        engine_for(path=str(prefix))
    variants = [{"method": "stock", "type": "Q3_K_M"}, {"method": "tuned", "match": "Q3_K_M"}]
    config = small_config(llama, variants, engine={"path": str(prefix), "converter": str(engine.layout.converter)})
    config["evaluate"] |= {"speed": {"prompt": 8, "generate": 2, "repetitions": 2}, "chat": True}
    project = QuickProject(tmp_path, config)
    project.run()
    for row in project.rows.values():
        assert row["engine"]["commit"] == "b9222" and row["speed"][0]["decode_tps"] > 0 and row["chat"]["samples"]
    assert project.rows["tuned-Q3_K_M"]["bytes"] <= project.rows["Q3_K_M"]["bytes"]
