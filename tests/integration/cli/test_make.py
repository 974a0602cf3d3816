"""These tests run `quantmill make` in this process, with the quick scheduler in place of Snakemake."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from quantmill.cli import main, run_command
from quantmill.runtimes.llamacpp import git
from support import warm
from support.project import small_config


@pytest.fixture
def make(here, monkeypatch, capsys, engine):
    def run(_named, flags, **_options):
        command = [warm.python(), "-m", "support.scheduler", "--configfile", "config/config.yaml", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stderr)
        return run_command.RunOutcome(done.returncode, True)

    def make(*words):
        """Return the exit status or the error, and the output."""
        monkeypatch.setattr(sys, "argv", ["quantmill", "make", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            main()
        os.chdir(here)
        return exited.value.code, capsys.readouterr().out

    monkeypatch.setattr(run_command, "run", run)
    return make


def variants(folder):
    return yaml.safe_load((folder / "config/config.yaml").read_text())["variants"]


def test_every_target_gets_a_stock_file_to_compare_with(make, here, llama):
    (here / "my model").symlink_to(llama)
    folder = here / "my model-quantized"
    status, output = make("my model", "--engine", "packaged", "--dry-run")
    assert status == 0 and "Disk: ~" in output and "Time: ~" in output
    assert variants(folder) == [{"method": "stock", "type": "Q4_K_M"}, {"method": "tuned", "match": "Q4_K_M"}]
    assert make("my model", "--gpu", "RTX 4090", "--context", "1k", "--size", "1GB", "--dry-run")[0] == 0
    assert make("my model", "--quant", "q5_0,Q4_K_M", "--stock", "--dry-run")[0] == 0
    assert variants(folder)[2:] == [
        {"method": "stock", "type": "Q8_0"},
        {"method": "tuned", "size": "1GB"},
        {"method": "tuned", "fit": {"gpu": "RTX 4090", "context": 1024}},
        {"method": "stock", "type": "Q5_0"},
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--quant", "Q4_KM"], "did you mean Q4_K_M?"),
        (["--size", "2KB"], "--size 2KB is too small"),
        (["--size", "2KB", "--stock"], "--size 2KB is too small"),
        (["--gpu", "RTX 9"], "RTX 9"),
        (["--context", "8k"], "--context needs a device"),
    ],
)
def test_a_bad_target_leaves_nothing_behind(make, here, llama, words, message):
    assert message in make(llama, "--engine", "packaged", "--out", "a/b", *words)[0]
    assert not list(here.iterdir())


def test_without_a_network_the_packaged_engine_is_offered(make, here, llama, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(git, "UPSTREAM", f"http://127.0.0.1:{closed.getsockname()[1]}/llama.cpp")
        assert "`--engine packaged`" in make(llama)[0]
    assert not list(here.iterdir())


def test_a_project_is_extended_and_ends_with_a_command_that_can_be_run(make, here, llama):
    (config := here / "mine/config/config.yaml").parent.mkdir(parents=True)
    config.write_text("# my own note\n" + yaml.safe_dump(small_config(llama)))
    assert make(llama, "--out", "mine", "--quant", "Q4_0", "--stock")[0] == 0
    stock = next((here / "mine").rglob("*-Q4_0.gguf"))
    made = stock.stat().st_mtime_ns

    status, output = make(llama, "--out", "mine", "--size", stock.stat().st_size + 2000)
    rows = json.loads((here / "mine/results/catalog/catalog.json").read_text())["variants"]
    assert status == 0 and stock.stat().st_mtime_ns == made and config.read_text().startswith("# my own note\n")
    assert all(row["status"] == "ok" for row in rows) and rows[1]["name"] == "Q4_0" and rows[-1]["method"] == "tuned"
    assert rows[-2]["bytes"] <= stock.stat().st_size + 2000
    assert all(f"{row['divergence']['text']['kld']:.3g}" in output.splitlines()[-4] for row in rows[-2:])
    server, _, file, *_ = shlex.split(output.splitlines()[-1])
    assert os.access(server, os.X_OK) and Path(server).name == "llama-server"
    assert Path(file) == here / "mine" / rows[-1]["path"]

    before = config.read_text()
    assert "made with another engine" in make(llama, "--out", "mine", "--engine", "file:///elsewhere@b1")[0]
    assert "name another folder with --out" in make(stock, "--out", "mine")[0]
    assert config.read_text() == before


def test_a_dry_run_needs_only_the_models_config(make, here, llama):
    (here / "bare").mkdir()
    (here / "bare/config.json").write_bytes((llama / "config.json").read_bytes())
    status, output = make("bare", "--engine", "packaged", "--size", "1MB", "--gpu", "RTX 4090", "--dry-run")
    assert status == 0 and "tuned-1MB" in output and "Disk: ~" in output
    assert "has no model.safetensors" in make("bare", "--engine", "packaged")[0]
