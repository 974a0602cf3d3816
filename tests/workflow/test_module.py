"""quantmill is an ordinary Snakemake workflow: it runs from a project's Snakefile, and as another's module."""

import json
import re
import subprocess
import zipfile

import pytest
import yaml

from quantmill.cli import projects
from support.project import BIN, ROOT, small_config
from support.shapes import described

IMPORT = "from quantmill import SNAKEFILE\n"


def snakemake(*flags, status=0):
    command = [BIN / "snakemake", "--cores", "2", *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def rules_in(listing):
    return set(re.findall(r"(?m)^\s*(?:local)?rule (\w+):", listing))


@pytest.fixture
def planned(here):
    """Write a project that can be planned but not run, and return its config."""
    config = {"models": [described(here / "8b", 2, 1024)], "variants": [{"method": "stock", "type": "Q8_0"}]}
    projects.write(here, yaml.safe_dump(config))
    return config


def test_a_project_s_snakefile_has_no_lints_and_takes_no_lock(planned, here):
    assert "in a good condition" in snakemake("--lint")
    assert not (here / "results/.locks").exists()


def test_a_folder_keeps_the_workflow_that_it_has(here):
    (here / "workflow").mkdir()
    (here / "workflow/Snakefile").touch()
    projects.write(here, "models: [a/b]")
    assert not (here / "Snakefile").exists() and not (here / "profiles/default").exists()


def test_renamed_rules_keep_their_resources_on_a_cluster(planned, here):
    (here / "config/config.yaml").write_text("samples: [1, 2]\n")
    (here / "Snakefile").write_text(
        f"{IMPORT}module quantmill:\n    snakefile: SNAKEFILE\n    config: {planned!r}\n"
        "use rule * from quantmill as q_*\n"
        "use rule stock from quantmill as q_stock with:\n    threads: 7\n"
    )
    listing = snakemake("--dry-run", "--profile", "profiles/slurm", "--cores", "16")
    assert "threads: 7" in listing.partition("\nrule q_stock:")[2].partition("\n\n")[0]
    assert "slurm_partition=gpu" in listing.partition("\nrule q_parity:")[2].partition("\n\n")[0]


@pytest.mark.slow
def test_an_include_reads_the_config_that_the_snakefile_names(planned, here):
    (here / "config/config.yaml").rename(here / "mine.yaml")
    (here / "Snakefile").write_text(f'{IMPORT}configfile: "mine.yaml"\ninclude: SNAKEFILE\n')
    assert {"all", "stock", "catalog"} <= rules_in(snakemake("--dry-run"))
    assert rules_in(snakemake("--dry-run", "fetch")) == {"engine", "weights", "fetch"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('    prefix: "elsewhere"\n', "remove its `prefix`"),
        ('    config: {"model": []}\n', "the module's config: model: unknown key; did you mean models?"),
        (
            'module other:\n    snakefile: SNAKEFILE\n    config: {"models": ["a/b"]}\n'
            "use rule * from quantmill as first_*\nuse rule * from other as second_*\n",
            "import quantmill once",
        ),
    ],
)
def test_a_module_that_cannot_work_is_refused(planned, here, lines, message):
    (here / "Snakefile").write_text(
        f"{IMPORT}module quantmill:\n    snakefile: SNAKEFILE\n{lines}use rule * from quantmill\n"
    )
    assert message in snakemake("--dry-run", status=1)


@pytest.mark.slow
def test_the_manual_s_workflow_runs_reruns_and_reports(here, llama, pytestconfig):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/snakemake.md").read_text())[1]
    # A `run` rule starts a second Snakemake, and a changed param reruns a rule that is not quantmill's.
    own = '\nrule note:\n    input: rules.ship.output\n    output: "note.txt"\n    params: word=config["word"]\n'
    own += '    run: Path(output[0]).write_text(params.word)\nonsuccess: print("my own hook")\n'
    (here / "Snakefile").write_text(example + own)
    config = small_config(llama, [{"method": "stock", "type": "Q8_0"}], divergence=False)
    config["models"] = [{"source": str(llama), "name": "mine"}]
    config["engine"] = {"path": pytestconfig.getoption("engine")}
    (here / "config.yaml").write_text(yaml.safe_dump({"quantmill": config, "word": "one"}))

    assert "my own hook" in snakemake("ship", "note")
    rows = json.loads((here / "results/catalog/catalog.json").read_text())["variants"]
    assert (here / "shipped/mine.gguf").stat().st_size == next(row["bytes"] for row in rows if row["name"] == "Q8_0")
    assert rules_in(snakemake("note", "--config", "word=two")) == {"note"}
    assert (here / "note.txt").read_text() == "two"
    forced = rules_in(snakemake("--dry-run", "--forcerun", "quantmill_stock"))
    assert forced == {"quantmill_stock", "quantmill_catalog", "ship"}

    snakemake("--report", "report.zip")
    with zipfile.ZipFile(here / "report.zip") as report:
        held = {name.rpartition("/")[2]: report.read(name) for name in report.namelist()}
    for name in ("index.html", "catalog.json", "catalog.csv", "README.md"):
        assert held[name] == (here / "results/catalog" / name).read_bytes()
