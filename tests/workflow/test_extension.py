"""The measurement in docs/architecture.md works with one more line elsewhere."""

import re
import shutil

import pytest

from support.project import ROOT, Project, small_config


@pytest.mark.slow
def test_the_manual_s_measurement_needs_its_module_and_one_line(tmp_path, llama):
    copy = tmp_path / "copy"
    for name in ("src", "workflow", "profiles", "envs"):
        shutil.copytree(ROOT / name, copy / name)
    code = re.search(r"(?s)### Adding a measurement.*?```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    (copy / "src/quantmill/evaluate/variety.py").write_text(code[1])
    listing = copy / "src/quantmill/registry.py"
    listing.write_text(listing.read_text().replace("MODULES = [", 'MODULES = ["quantmill.evaluate.variety",'))

    project = Project(tmp_path / "run", small_config(llama), {"PYTHONPATH": str(copy / "src")})
    project.config["evaluate"]["variety"] = True
    assert "variety/tiny llama/reference/text" in project.run()
    (result,) = project.rows["reference"]["variety"]
    assert 1 < result["tokens"] <= 64
    assert "variety.0" in (project.folder / "results/catalog/catalog.csv").read_text()
    assert all(
        "Variety" in (project.folder / "results/catalog" / name).read_text() for name in ("README.md", "index.html")
    )
