"""These tests run `quantmill make` and `score` in this process, with the quick scheduler in place of Snakemake."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from quantmill.cli import main, run_command
from quantmill.config.corpora import DEFAULT_EVALUATION
from support import tiny, warm
from support.project import small_config


@pytest.fixture
def make(here, monkeypatch, capsys, engine):
    def run(_named, flags, **_options):
        command = [warm.python(), "-m", "support.scheduler", "--configfile", "config/config.yaml", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stderr)
        return run_command.RunOutcome(done.returncode, True)

    def make(*words, command="make"):
        """Return the exit status or the error, and the output."""
        monkeypatch.setattr(sys, "argv", ["quantmill", command, *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            main()
        os.chdir(here)
        return exited.value.code, capsys.readouterr().out

    monkeypatch.setattr(run_command, "run", run)
    return make


def config_of(folder):
    return yaml.safe_load((folder / "config/config.yaml").read_text())


def variants(folder):
    return config_of(folder)["variants"]


def start_project(here, model):
    """Write a project that measures little."""
    (config := here / "mine/config/config.yaml").parent.mkdir(parents=True)
    settings = small_config(model)
    settings["corpora"]["text"]["samples"] = 8
    config.write_text("# my own note\n" + yaml.safe_dump(settings))
    return config


def rows_of(folder):
    return {row["name"]: row for row in json.loads((folder / "results/catalog/catalog.json").read_text())["variants"]}


def write_log(path, count):
    """Write the requests of some conversations of two exchanges, and their responses."""
    with path.open("w") as file:
        for number in range(count):
            roles = enumerate(["user", "assistant"] * 2)
            said = [{"role": role, "content": tiny.prose(4 * number + turn, 2)} for turn, role in roles]
            for end in (1, 3):
                row = {"request": {"messages": said[:end]}, "response": {"choices": [{"message": said[end]}]}}
                print(json.dumps(row), file=file)


def test_every_target_gets_a_stock_file_to_compare_with(make, here, llama):
    (here / "my model").symlink_to(llama)
    folder = here / "my model-quantized"
    status, output = make("my model", "--engine", "packaged", "--dry-run")
    assert status == 0 and "Disk: ~" in output and "Time: ~" in output
    assert variants(folder) == [{"method": "stock", "type": "Q4_K_M"}, {"method": "tuned", "match": "Q4_K_M"}]
    assert not re.search(r"\| imatrix ", output) and re.search(r"\| speed +\| +2 ", output)
    assert re.search(r"\| chat +\| +2 ", output) and (folder / "Snakefile").exists()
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
        (["--ram", "64GB"], "--ram needs a device"),
        (["--kld", "0.1", "--stock"], "--kld needs a tuned file"),
        (["--format", "mlx", "--quant", "Q4_K_M"], "such as 4.5bpw"),
        (["--format", "mlx", "--effort", "high"], "--effort does not apply to --format mlx"),
        (["--beat", "./lost.gguf"], "lost.gguf does not exist"),
        (["--data", "lost.jsonl"], "lost.jsonl does not exist"),
        (["--field", "text"], "add that with --data"),
    ],
)
def test_a_bad_target_leaves_nothing_behind(make, here, llama, words, message):
    assert message in make(llama, "--engine", "packaged", "--out", "a/b", *words)[0]
    assert not list(here.iterdir())


def test_without_github_the_packaged_engine_is_taken(make, here, llama):
    assert make(llama, "--out", "a", "--dry-run")[0] == 0
    assert config_of(here / "a")["engine"] == {"release": "auto"}
    assert "packaged" in (here / "a/config/config.lock.json").read_text()


def test_a_project_is_extended_and_ends_with_a_command_that_can_be_run(make, here, llama):
    config = start_project(here, llama)
    assert make(llama, "--out", "mine", "--quant", "Q4_0", "--stock")[0] == 0
    stock = next((here / "mine").rglob("*-Q4_0.gguf"))
    made = stock.stat().st_mtime_ns

    status, output = make(llama, "--out", "mine", "--size", stock.stat().st_size + 2000)
    rows = json.loads((here / "mine/results/catalog/catalog.json").read_text())["variants"]
    assert status == 0 and stock.stat().st_mtime_ns == made and config.read_text().startswith("# my own note\n")
    assert all(row["status"] == "ok" for row in rows) and rows[1]["name"] == "Q4_0" and rows[-1]["method"] == "tuned"
    assert rows[-2]["bytes"] <= stock.stat().st_size + 2000
    low, high = rows[-1]["against_stock"]["kld_ratio_interval"]
    assert re.search(r"Against \w+, tuned-\d+ .* 95% interval [\d.]+ to [\d.]+\) on text", output) and low < high
    assert all(f" {row['divergence']['text']['kld']:.3g} ± " in output for row in rows[-2:])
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


@pytest.mark.parametrize(
    ("words", "entry"),
    [
        (["--kld", "0.05"], {"kld": 0.05}),
        (["--tokens", "2M"], {"match": "Q4_K_M", "effort": "high", "tokens": "2M"}),
        (["--gpu", "RTX 4090", "--ram", "64GB"], {"fit": {"gpu": "RTX 4090", "ram": "64GB", "context": 8192}}),
        (["--format", "mlx"], {"bpw": 4.5, "format": "mlx"}),
        (["--format", "MLX", "--gpu", "M4 16GB"], {"fit": {"gpu": "M4 16GB", "context": 8192}, "format": "mlx"}),
    ],
)
def test_each_flag_writes_its_key(make, here, llama, words, entry):
    assert make(llama, "--engine", "packaged", "--out", "a", "--dry-run", *words)[0] == 0
    assert variants(here / "a")[-1] == {"method": "tuned", **entry}


def test_own_text_is_split_and_is_added_once(make, here, llama):
    write_log(here / "secret.jsonl", 1)
    flags = (llama, "--engine", "packaged", "--out", "a", "--dry-run", "--data", "secret.jsonl")
    assert "too few documents" in make(*flags)[0] and not (here / "a").exists()
    write_log(here / "secret.jsonl", 30)
    status, output = make(*flags)
    config, path = config_of(here / "a"), str(here / "secret.jsonl")
    assert status == 0 and "tuned-Q4_K_M-own" in output and "secret" not in str(config["variants"])
    assert config["corpora"]["own"]["sources"] == [{"path": path, "split": "train"}, {"builtin": "mix"}]
    assert config["corpora"]["own-test"] == {"sources": [{"path": path, "split": "test"}], "score": "replies"}
    assert config["evaluate"]["divergence"] == [*DEFAULT_EVALUATION, "own-test"]
    assert make(*flags)[0] == 0 and config_of(here / "a") == config


@pytest.mark.slow
def test_own_text_is_compared_with_general_text(make, here, llama):
    config = start_project(here, llama)
    write_log(here / "log.jsonl", 40)
    assert make(llama, "--out", "mine", "--data", "log.jsonl", "--dry-run")[0] == 0
    edited = yaml.safe_load(config.read_text())
    edited["corpora"]["own"] |= {"samples": 16, "length": 64}
    config.write_text(yaml.safe_dump(edited))
    status, output = make(llama, "--out", "mine", "--data", "log.jsonl")
    assert status == 0 and re.search(r"\| own-test .* to [\d.]+\)", output) and "again without --data" in output
    status, output = make(llama, "--out", "mine")
    assert status == 0 and "Against tuned-Q4_K_M, tuned-Q4_K_M-own" in output
    assert rows_of(here / "mine")["tuned-Q4_K_M-own"]["seen_corpora"] == []


@pytest.mark.slow
def test_others_files_are_scored_and_beaten(make, here, llama):
    start_project(here, llama)
    assert make(llama, "--out", "mine", "--quant", "Q4_0", "Q8_0", "--stock")[0] == 0
    for owner, kind in {"small": "Q4_0", "large": "Q8_0"}.items():
        (here / owner).mkdir()
        (here / owner / "m.gguf").write_bytes((here / "mine" / rows_of(here / "mine")[kind]["path"]).read_bytes())
    (here / "cut.gguf").write_bytes((here / "small/m.gguf").read_bytes()[:-5000])
    write_log(here / "log.jsonl", 8)

    flags = ("--against", llama, "--data", "log.jsonl", "--out", "scores", "--engine", "packaged")
    status, output = make("large/m.gguf", "small/m.gguf", "cut.gguf", *flags, command="score")
    rows = rows_of(here / "scores")
    assert status == 1 and "cut was not measured" in output and list(rows["small-m"]["divergence"]) == ["own-all"]
    assert re.search(r"Against large-m, small-m is \d+% smaller and shows [\d,]+% more KLD .*95% interval", output)
    assert [entry["name"] for entry in variants(here / "scores")] == ["large-m", "small-m"]

    status, output = make(llama, "--out", "mine", "--beat", "small/m.gguf")
    rows = rows_of(here / "mine")
    assert status == 0 and rows["tuned-theirs"]["bytes"] <= rows["theirs"]["bytes"]
    assert rows["tuned-theirs"]["against"][0]["verdict"] == "better" and "tuned-theirs wins." in output


@pytest.mark.slow
def test_an_mlx_folder_is_made_for_a_mac_and_can_be_scored(make, here, llama):
    start_project(here, llama)
    status, output = make(llama, "--out", "mine", "--format", "mlx", "--gpu", "M4 16GB", "--context", "512")
    server, _, folder, *_ = shlex.split(output.splitlines()[-1])
    assert status == 0 and server == "mlx_lm.server" and (Path(folder) / "config.json").exists()
    status, output = make(shutil.copytree(folder, here / "copy"), "--against", llama, "--out", "mine", command="score")
    _, made, scored = rows_of(here / "mine").values()
    kld = scored["divergence"]["text"]["kld"]
    assert status == 0 and scored["format"] == "mlx" and f" {kld:.3g} ± " in output
    assert kld == pytest.approx(made["divergence"]["text"]["kld"], rel=1e-3)
