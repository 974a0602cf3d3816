"""These tests feed the display what Snakemake and the jobs would send."""

import io
import os
import subprocess
import sys

import pytest
from rich.console import Console
from tqdm import tqdm

from quantmill.cli import display
from quantmill.jobs import progress
from quantmill.workflow.events import MARK, Event

FORMAT = progress.FOR_DISPLAY["TQDM_BAR_FORMAT"]


def started(terminal):
    shown = display.Display(Console(file=io.StringIO(), force_terminal=terminal, width=120, _environ={"TERM": "xterm"}))
    send(shown, kind="planned", jobs=3, seconds=3000, log="the.log")
    send(shown, kind="started", log="a.log", title="stock [bold]m", seconds=1000)
    send(shown, kind="started", log="b.log", title="speed m", seconds=1000, queued=True)
    return shown


def send(shown, **fields):
    shown.take(MARK + Event(**fields).model_dump_json())


def test_a_jobs_bars_go_to_its_file_and_its_messages_pass_through(here):
    script = """if True:
        import os, sys
        from quantmill.jobs import progress
        sys.stderr = progress.Stream(os.dup(2), "a.log")
        from tqdm import tqdm
        assert progress.read("a.log") is None and "TQDM_BAR_FORMAT" not in os.environ
        with tqdm(desc="Endless"):
            assert progress.read("a.log") is None
        with tqdm(total=4, desc="Outer"), tqdm(total=8, desc="Scoring: set 1") as inner:
            inner.update(2)
            inner.refresh()
            print(*progress.read("a.log")[:2])
            print("warning: odd", file=sys.stderr)
        assert progress.read("a.log").share == 0
        progress.cover(0.5, 0.75)
        with tqdm(total=4, initial=2, desc="A later stage"):
            assert progress.read("a.log").share == 0.625"""
    environment = os.environ | progress.FOR_DISPLAY
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("Scoring: set 1 0.25\n", "warning: odd\n")


@pytest.mark.parametrize("terminal", [True, False])
def test_each_running_job_has_a_line_and_the_run_has_a_total(here, monkeypatch, terminal):
    monkeypatch.setattr(display, "_PLAIN_SECONDS", -1)
    shown = started(terminal)
    progress.file_for("a.log").write_text(tqdm.format_meter(3, 4, 90, prefix="Scoring", bar_format=FORMAT))
    shown.refresh()
    shown.close()
    output = shown.console.file.getvalue()
    job, total = (next(line for line in output.splitlines() if name in line) for name in ("stock [bold]m", "Total"))
    assert "75%" in job and "Scoring, 0:30 left" in job
    assert "0/3 jobs" in total and "25%" in total and "1 queued" in total and "speed m" not in output
    assert ("\x1b" in output) == terminal and not progress.file_for("a.log").exists()


def test_results_and_errors_are_shown_once_and_as_text(here):
    shown = started(False)
    shown.take("error: stock m: bad \x1b[2J[red]name")
    send(shown, kind="failed", log="a.log", messages=["error: stock m: bad \x1b[2J[red]name"])
    send(shown, kind="finished", log="b.log", result="KLD 0.01", messages=["warning: from a node"])
    shown.close()
    lines = shown.console.file.getvalue().splitlines()[1:]
    assert lines[0] == "error: stock m: bad ?[2J[red]name" and lines[1].endswith("failed; its log is a.log")
    assert lines[2] == "warning: from a node" and lines[3].startswith("[1/3] speed m") and "KLD 0.01" in lines[3]
    assert lines[4].startswith("1/3 jobs finished") and lines[4].endswith("and 1 failed.")
