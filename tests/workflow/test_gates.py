"""A run that requires a passing variant fails without one, however it is started, and still compares its files."""

import pytest

from support import tiny
from support.project import ROOT, Project, small_config


@pytest.mark.slow
def test_require_fails_every_run_until_a_variant_passes(engine, llama, llama_gguf, tmp_path, pytestconfig):
    engine.run("llama-quantize", llama_gguf, tmp_path / "theirs.gguf", "Q4_0")
    rival = {"method": "existing", "source": str(tmp_path / "theirs.gguf"), "name": "theirs"}
    config = small_config(llama, [{"method": "stock", "type": ["Q8_0", "Q4_0"], "calibration": False}, rival])
    config["corpora"]["text"]["samples"] = 8
    config["corpora"]["notes"] = {"sources": [{"path": "notes.txt"}], "samples": 8, "length": 64}
    config["evaluate"]["divergence"].append("notes")
    config |= {"engine": {"path": pytestconfig.getoption("engine")}, "gates": {"max_kld": 1e-9, "require": True}}
    project = Project(tmp_path / "run", config)
    (project.folder / "notes.txt").write_text(tiny.prose(1, 200))

    project.run(status=1)
    assert "passes, and gates.require is set" in project.output
    assert project.rows["Q8_0"]["rejected"] and project.catalog["models"][0]["smallest_passing"] is None
    (closer,), (twin,) = project.rows["Q8_0"]["against"], project.rows["Q4_0"]["against"]
    assert (closer["verdict"], closer["trade_off"], twin["verdict"]) == ("better", True, "same")
    assert closer["kld_ratio_interval"][0] < closer["kld_ratio"] < closer["kld_ratio_interval"][1] < 1

    output = project.command("snakemake", "--snakefile", str(ROOT / "Snakefile"), "--cores", "2", status=1)
    assert "passes, and gates.require is set" in output and project.rows["Q8_0"]["status"] == "ok"

    limit = 2 * project.rows["Q8_0"]["divergence"]["notes"]["kld"]
    config["gates"] |= {"max_kld": limit, "corpus": "notes"}
    assert project.run() == {"catalog", "gates"}
    assert "Q8_0 is the smallest file that passes the gates." in project.output.replace("\\", "")
    assert project.run() == set()
