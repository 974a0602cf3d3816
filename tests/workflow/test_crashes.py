"""These tests interrupt a run, kill it or fill its disk, and then repeat it."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support import tiny
from support.project import BIN, Project, mirror_engine, replace

COMMAND = [str(BIN / "quantmill"), "run", "--cores", "2", "--configfile", "my config.yaml"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, engine, llama):
    top = tmp_path_factory.mktemp("crashes")
    own = mirror_engine(engine, top / "engine")
    # With STALL set, it writes its file and its process id, and then hangs.
    replace(
        own / "bin/llama-quantize",
        f"""#!/bin/sh
        "{engine.layout.tools}/llama-quantize" "$@" || exit
        if [ "$5" = Q4_0 ] && [ "$STALL" ]; then echo $$ > "$STALL.new"; mv "$STALL.new" "$STALL"; exec sleep 600; fi
        """,
    )
    (top / "text.txt").write_text(tiny.prose(1, 100))
    config = {
        "models": [str(llama)],
        "corpora": {"mine": {"sources": [{"path": str(top / "text.txt")}], "samples": 4, "length": 64}},
        "calibration": "mine",
        "variants": [{"method": "stock", "type": "Q4_0"}],
        "evaluate": {"divergence": ["mine"], "speed": False, "chat": False},
        "engine": {"path": str(own)},
    }
    project = Project(top / "run", config)
    project.run()
    return project


@pytest.fixture
def project(undisturbed, tmp_path):
    fresh = Project(tmp_path / "run", undisturbed.config)
    shutil.copy(undisturbed.folder / "my config.yaml", fresh.folder)
    return fresh


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def heed_ctrl_c():
    """Tests that a script starts in the background inherit an ignored SIGINT, and would pass that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def contents(project):
    results = project.folder / "results"
    found = (path for path in results.rglob("*") if path.is_file())
    kept = (path for path in found if path.relative_to(results).parts[0] not in ("logs", "benchmarks", ".locks"))
    return {str(path.relative_to(results)): path.read_bytes() for path in kept}


@pytest.mark.slow
def test_the_same_command_finishes_after_any_signal(undisturbed, project, tmp_path):
    stall = tmp_path / "stall"

    def start(sign):
        stall.unlink(missing_ok=True)
        env = os.environ | {"STALL": str(stall)}
        run = subprocess.Popen(COMMAND, cwd=project.folder, env=env, start_new_session=True, preexec_fn=heed_ctrl_c)
        wait_for(lambda: sign.exists() or run.poll() is not None)
        assert run.returncode is None
        return run

    run = start(project.folder / "results/failures/convert/tiny llama.json")
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()
    stops = [(os.killpg, signal.SIGKILL), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)]
    for stop, sent in [*stops, (os.kill, signal.SIGTERM)]:
        run = start(stall)
        if (stop, sent) == stops[0]:
            second = subprocess.run(COMMAND, cwd=project.folder, capture_output=True, text=True)
            assert "another run is at work" in second.stderr
        stop(run.pid, sent)
        assert run.wait(300) == (-sent if sent == signal.SIGKILL else 128 + sent)
        wait_for(lambda: not is_running(stall.read_text().strip()))
    assert "convert/tiny llama" not in project.run()
    assert contents(project) == contents(undisturbed)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, to make a small disk")
@pytest.mark.slow
def test_the_same_command_finishes_after_a_full_disk(undisturbed, project, tmp_path):
    (small := tmp_path / "small").mkdir()
    script = """
        cp "$0"/*.yaml . && head -c 100M /dev/zero > filler 2> /dev/null
        for freed in 0 1M 2M; do truncate -s -$freed filler; "$@" && exit 9; done
        rm filler && "$@" && cp -r results "$0"
    """
    box = ["bwrap", "--dev-bind", "/", "/", "--size", str(64 * 2**20), "--tmpfs", small, "--chdir", small]
    env = os.environ | {"QUANTMILL_NO_DISK_CHECK": "1"}
    done = subprocess.run([*box, "sh", "-c", script, project.folder, *COMMAND], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "No space left on device" in done.stderr
    assert contents(project) == contents(undisturbed)
