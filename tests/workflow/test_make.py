"""This test runs `quantmill make` through Snakemake and the display."""

import os
import subprocess

from support import standin_hub
from support.project import BIN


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
