"""A real run reads odd paths, and ends with one message on a bad config."""

import pytest

from quantmill import files
from support import tiny
from support.project import ROOT, Project, small_config


@pytest.mark.parametrize("command", [["quantmill", "run"], ["snakemake", "--cores=1", "-s", ROOT / "Snakefile"]])
def test_bad_input_ends_a_run_with_one_message(tmp_path, command):
    project = Project(tmp_path, {"models": ["a/b"], "variants": [{"method": "stock", "type": "Q4KM"}]})
    output = project.command(*command, status=1)
    assert output.count("error") == 1 and output.endswith("did you mean Q4_K_M?\n")
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_paths_may_have_a_tilde_spaces_and_any_letters(tmp_path, llama_gguf):
    (home := tmp_path / "Zoë 日本").mkdir()
    (home / "mein Modell, é.gguf").symlink_to(llama_gguf)
    (home / "Texte ü.txt").write_text(tiny.prose(1, 400))
    config = small_config("~/mein Modell, é.gguf", [{"method": "stock", "type": "Q4_K_M", "name": "für Ölaf"}])
    config["corpora"]["calibration"]["sources"] = [{"path": "~/Texte ü.txt"}]
    config["corpora"]["long"] = {"sources": [{"builtin": "code"}], "samples": 2, "length": "2k"}
    config["evaluate"] |= {"divergence": ["text", "long"], "speed": {"prompt": 8, "generate": 2, "repetitions": 2}}
    project = Project(home / "mein Lauf", config, {"HOME": str(home), "QUANTMILL_CACHE": str(files.cache_dir())})
    project.run(status=1)
    row = project.rows["für Ölaf"]
    assert row["divergence"]["text"]["kld"] > 0 and row["speed"]
    assert "windows of 2048 tokens are more than the model's context of 1024" in row["error"]
