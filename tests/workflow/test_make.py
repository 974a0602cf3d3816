"""These tests run `quantmill make` through Snakemake and the display."""

import os
import subprocess

import pytest
import yaml

from support import standin_hub
from support.project import BIN, small_config


@pytest.mark.slow
def test_an_unknown_architecture_is_reported_before_weights_are_fetched(here, llama):
    files = {path.name: path.read_bytes() for path in llama.iterdir() if path.suffix != ".gguf"}
    with standin_hub.serve() as hub:
        hub.push("org/new", files | {"config.json": files["config.json"].replace(b"LlamaFor", b"NovelFor")})
        command = [BIN / "quantmill", "make", "org/new", "--engine", "packaged"]
        done = subprocess.run(command, env=os.environ | hub.environment(here), capture_output=True, text=True)
        assert not hub.fetched(".safetensors")
    assert done.returncode == 1 and done.stderr.count("does not know this model's architecture") == 1, done.stderr
    assert "engine: {git: " in done.stderr and "Serve it" not in done.stdout
    assert not any(noise in done.stderr for noise in ("localrule", "CalledProcessError", "Traceback", "WorkflowError"))


@pytest.mark.slow
def test_the_file_is_named_before_speed_and_chat_are_measured(here, llama, pytestconfig):
    config = small_config(llama, engine={"path": pytestconfig.getoption("engine")})
    config["evaluate"] |= {"speed": {"prompt": 16, "generate": 4}, "chat": True, "run_reference": False}
    (here / "config").mkdir()
    (here / "config/config.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "quantmill", "make", llama, "--out", ".", "--cores", "1"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    before, _, after = done.stdout.partition("You can use it now.")
    assert done.returncode == 0 and "95% interval" in before and "The file is" in before, done.stdout
    assert "] speed" not in before and "] chat" not in before
    assert after.count("] speed") == after.count("] chat") == 2 and "Decode t/s" in after
