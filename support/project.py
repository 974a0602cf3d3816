"""A project is a folder with a config in it, in which a test runs quantmill's commands."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from quantmill.config.engine import EngineSettings
from quantmill.records.results import EngineRequest
from quantmill.runtimes.llamacpp import layout, provision
from quantmill.runtimes.llamacpp.engine import Engine
from support import tiny, warm

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


class Project:
    """This runs the real commands, so a run starts Snakemake, and an interpreter for each job. Prefer QuickProject."""

    def __init__(self, folder, config, env=None):
        self.folder, self.config, self.env = folder, config, env or {}
        folder.mkdir(parents=True, exist_ok=True)

    def command(self, *words, status=0):
        """Run a command on the project's config, and return all that it printed."""
        (self.folder / "my config.yaml").write_text(yaml.safe_dump(self.config))
        done = subprocess.run(
            [*self._program(*words), "--configfile", "my config.yaml"],
            cwd=self.folder,
            env=os.environ | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        assert "Traceback" not in done.stdout, done.stdout
        assert not list(self.folder.rglob("*.part"))
        return done.stdout

    def copy(self, folder):
        """Return a copy of the project, with its results, in a new folder."""
        copied = shutil.copytree(self.folder, folder, symlinks=True)
        return type(self)(copied, copy.deepcopy(self.config), dict(self.env))

    def _program(self, name, *words):
        return [BIN / name, *words, *["--verbose"] * (words[0] == "run")]  # Tests read Snakemake's listing.

    def run(self, *flags, status=0):
        """Run the due jobs, and return those that wrote a record, each as `step/key`."""
        before = self._records()
        self.output = self.command("quantmill", "run", "--cores", "2", *flags, status=status)
        return {job for job, written in self._records().items() if before.get(job) != written} - {"plan"}

    def _records(self):
        top = self.folder / "results/records"
        return {str(path.relative_to(top))[:-5]: path.stat().st_mtime_ns for path in top.rglob("*.json")}

    @property
    def catalog(self):
        return json.loads((self.folder / "results/catalog/catalog.json").read_text())

    @property
    def rows(self):
        return {row["name"]: row for row in self.catalog["variants"]}


class QuickProject(Project):
    """This runs the same jobs without Snakemake, in forks of a warm interpreter, which takes a fraction of the time.

    `run` takes `--until KIND` and `--forcerun KIND`. As in a real run, a test's monkeypatches do not reach the jobs.
    """

    def _program(self, name, *words):
        if (name, words[0]) == ("quantmill", "run"):
            return [warm.python(), "-m", "support.scheduler", *words[1:]]
        return [warm.python(), BIN / name, *words]


def request_for(identity=None, **settings):
    config = EngineSettings(**settings)
    return EngineRequest(config=config, identity=identity or provision.local_identity(config))


def engine_for(identity=None, **settings):
    return Engine(provision.decide_cuda(request_for(identity, **settings)), 2)


def mirror_engine(engine, target):
    """Make an install prefix of links to a real engine, in which a test can replace a part."""
    real = engine.layout
    converter = [real.converter, *(real.converter.with_name(name) for name in layout.CONVERTER_PACKAGES)]
    headers = [*real.headers, *real.headers[0].parent.glob("mtmd*.h")]
    for part, paths in {"bin": {*real.tools.iterdir(), *converter}, "include": headers}.items():
        (target / part).mkdir(parents=True)
        for path in paths:
            (target / part / path.name).symlink_to(path)
    (target / "lib").symlink_to(real.library.parent)
    (target / "conda-meta").symlink_to(real.tools.parent / "conda-meta")
    return target


def source_tree(engine, source):
    """Make a source tree whose CMake targets link to an engine's programs, since compiling would take minutes.

    Each build adds a line to the file `builds` beside the tree.
    """
    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
    (source / "include").mkdir(parents=True)
    for header in engine.layout.headers:
        shutil.copy(header, source / "include")
    shutil.copy(engine.layout.converter, source / layout.CONVERTER)
    for package in filter(Path.exists, map(engine.layout.converter.with_name, layout.CONVERTER_PACKAGES)):
        shutil.copytree(package, source / package.name)
    (source / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.14)
        project(standin NONE)
        set(cuda "${{GGML_CUDA}}${{CMAKE_CUDA_ARCHITECTURES}}")
        file(APPEND "{source.parent}/builds" "native=${{GGML_NATIVE}} cuda=${{cuda}}\\n")
        file(MAKE_DIRECTORY "${{CMAKE_BINARY_DIR}}/bin")
        file(CREATE_LINK "{engine.layout.library}" "${{CMAKE_BINARY_DIR}}/bin/libllama.so" SYMBOLIC)
        foreach(tool {" ".join(layout.TOOLS)})
            add_custom_target(${{tool}} ln -s "{engine.layout.tools}/${{tool}}" bin/ VERBATIM)
        endforeach()
    """)
    return source


def replace(path, text):
    path.unlink()
    path.write_text(text)
    path.chmod(0o755)


def stock_project(kind, folder, model, engine_path):
    """Return a project of this class that has not run yet. It measures two stock variants, on text in its folder."""
    config = {
        "models": [{"source": str(model), "name": "tiny"}],
        "corpora": {
            "mine": {"sources": [{"path": "my notes.txt"}, {"builtin": "generated"}], "samples": 8, "length": 96},
            "heldout": {"sources": [{"path": "test.txt"}], "samples": 4, "length": 64},
        },
        "calibration": "mine",
        "variants": [{"method": "stock", "type": ["Q8_0", "Q4_K_M"]}],
        "evaluate": {"divergence": ["heldout"], "tasks": [], "speed": {"prompt": 16, "generate": 4, "depths": [0, 32]}},
        "engine": {"path": engine_path},
    }
    config["evaluate"]["chat"] = False
    project = kind(folder, config)
    (folder / "my notes.txt").write_text(tiny.prose(1, 30))
    (folder / "test.txt").write_text(tiny.prose(2, 100))
    return project


def small_config(model, variants=(), *, divergence=True, **keys):
    """Return a config that measures as little as still gives a figure."""
    corpora = {
        name: {"sources": [{"builtin": "docs", "split": split}], "samples": samples, "length": 64}
        for name, split, samples in (("calibration", "train", 16), ("text", "test", 2))
    }
    evaluate = {"divergence": ["text"] * divergence, "speed": False, "chat": False}
    config = {"models": [str(model)], "corpora": corpora, "calibration": "calibration", "variants": list(variants)}
    return config | {"evaluate": evaluate, **keys}
