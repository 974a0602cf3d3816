"""A full disk and a read-only cache are named as the cause, whichever library or program meets them."""

import errno
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from quantmill import files
from quantmill.cli import commands
from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import gguf_files, provision, tools
from quantmill.system import disks
from support.project import engine_for
from support.shapes import described


def write_too_much(model, engine_path):
    """Overfill the disk of the current folder in each way, and return what users would be told."""
    engine, values = engine_for(path=engine_path or None), torch.rand(2**18)

    def to_open_file():
        with Path("x").open("wb") as file:
            torch.save(values, file)

    def to_database():
        with sqlite3.connect("x") as database:
            database.execute("create table answers as select zeroblob(1000000)")

    def header():
        gguf_files.start_file(engine, model, Path("x"), {})

    def matrix():
        tempfile.tempdir = str(Path.cwd())
        tools.imatrix(engine, model, "hello world " * 100, Path("x"), chunks=1, length=32)

    writers = {
        "torch": lambda: torch.save(values, "x"),
        "torch, to an open file": to_open_file,
        "safetensors": lambda: save_file({"values": values}, "x"),
        "numpy": lambda: np.save("x", values.numpy()),
        "sqlite": to_database,
        "llama-quantize": lambda: tools.quantize(engine, model, None, "Q8_0", Path("x")),
        "ggml": header,
        "llama-imatrix": matrix,
    }
    told = {}
    for name, write in writers.items():
        with pytest.raises(Exception) as raised:
            write()
        told[name] = disks.explain_full(raised.value)
        for path in Path().iterdir():
            files.remove(path)
    return told


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, to make a small disk")
def test_a_full_disk_is_named_whatever_meets_it(llama_gguf, tmp_path, pytestconfig):
    box = ["bwrap", "--dev-bind", "/", "/", "--size", "16384", "--tmpfs", tmp_path, "--chdir", tmp_path]
    command = [sys.executable, __file__, llama_gguf, pytestconfig.getoption("engine") or ""]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
    done = subprocess.run([*box, *command], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    told = json.loads(done.stdout.splitlines()[-1])
    assert len(told) == 8 and all("the disk is full" in (message or "") for message in told.values()), told


def test_a_quota_is_found_behind_the_error_that_blames_something_else():
    error = QuantmillError("cannot read the dataset; check its name")
    assert disks.explain_full(error) is None and disks.explain_full(RuntimeError("CUDA out of memory")) is None
    error.__cause__ = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    assert "your quota on it is used up" in disks.explain_full(error) and "dataset" not in disks.explain_full(error)


@pytest.fixture
def unwritable_cache(here, monkeypatch):
    """Put the cache below a file, where even root cannot write."""
    (here / "file").touch()
    monkeypatch.setenv("QUANTMILL_CACHE", str(here / "file/cache"))


def test_a_plan_needs_no_cache(here, unwritable_cache, capsys):
    model = Path(described(here / "8b", 32, 4096))
    (model / "tokenizer.json").write_text("{}" + " " * 2**20)  # Only the hash of a large file is remembered.
    (here / "config.yaml").write_text(f"models: [{model}]")
    commands.plan([str(here / "config.yaml")], 2)
    printed = capsys.readouterr().out
    assert "| Q4_K_M " in printed and "sizes are rough guesses" in printed and "set QUANTMILL_CACHE" in printed


def test_an_engine_that_cannot_be_installed_names_the_cache(unwritable_cache):
    with pytest.raises(disks.CacheError, match=r"cannot install llama.cpp in the cache .*; set QUANTMILL_CACHE"):
        provision.provide(provision.default_request(), 1)


if __name__ == "__main__":
    print("", json.dumps(write_too_much(Path(sys.argv[1]), sys.argv[2])), sep="\n")
