"""The environment for `--sdm` has quantmill's libraries, and its jobs run the code that planned them."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.utils import canonicalize_name

from quantmill import paths
from quantmill.errors import QuantmillError
from quantmill.workflow import deployment
from support.project import ROOT


def versions(lines):
    return {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines)}


def test_the_conda_environment_pins_each_library_as_the_constraints_do():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.match(r"[\w-]+", line)[0] for line in required if not line.startswith("snakemake")]
    constraints = versions((ROOT / "envs/constraints.txt").read_text().split())
    listed = yaml.safe_load((ROOT / "workflow/envs/quantmill.yaml").read_text())["dependencies"][-1]["pip"]
    assert versions(listed) == {name: constraints[name] for name in names}


def test_a_python_without_quantmill_finds_its_code_version_and_files(here):
    deployment.link_code()
    script = "import quantmill, importlib.metadata as m; print(m.version('quantmill'), quantmill.SNAKEFILE.exists())"
    env = os.environ | {"PYTHONPATH": paths.CODE}
    done = subprocess.run([sys.executable, "-S", "-c", script], env=env, capture_output=True, text=True)
    assert re.fullmatch(r"\d\S+ True\n", done.stdout), done.stderr


def test_a_missing_image_is_refused_with_the_command_that_builds_it(here):
    with pytest.raises(QuantmillError, match=r"apptainer build \S+quantmill.sif quantmill.def"):
        deployment.check_image()
    assert paths.bundled("workflow/envs/quantmill.def").exists()
