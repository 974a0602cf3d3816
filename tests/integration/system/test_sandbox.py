import gzip
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest

from quantmill.errors import QuantmillError
from quantmill.evaluate.tasks import code
from quantmill.system import sandbox
from support import project

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")

with gzip.open(files("human_eval") / "data/HumanEval.jsonl.gz") as file:
    PROBLEMS = [json.loads(line) for line in file]


@pytest.fixture(scope="module")
def box():
    return sandbox.Sandbox(cpu_seconds=2)


def outcome(box, problem, answer, prose=False):
    return box.run(code.program(problem, f"{problem['test']}\ncheck({problem['entry_point']})", answer, prose=prose))


def test_every_reference_solution_passes():
    box = sandbox.Sandbox()
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda problem: outcome(box, problem, problem["canonical_solution"]), PROBLEMS))
    assert outcomes == [sandbox.PASSED] * 164


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return True", "failed: AssertionError"),
        ("exit(0)", "failed: "),
        ("import sys; sys.exit(0)", "failed: SystemExit"),
        ("import os; print('passed'); os._exit(0)", "exited early"),
        ("while True: pass", "timed out"),
        ("while True: print('x' * 9999)", "wrote too much"),
        ("import os; os.fork()", "failed: PermissionError"),
        ("bytearray(2**32)", "failed: MemoryError"),
    ],
)
def test_a_bad_solution_scores_nothing(box, body, expected):
    assert outcome(box, PROBLEMS[0], f"    {body}\n").startswith(expected)


def test_a_solution_sees_no_file_server_or_secret(box, tmp_path, monkeypatch):
    (mine := tmp_path / "mine.txt").write_text("kept")
    monkeypatch.setenv("HF_TOKEN", "secret")
    for path in (mine, project.ROOT / "README.md"):
        assert box.run([f"open({str(path)!r})"]) == "failed: FileNotFoundError"
    assert box.run([f"open({str(mine)!r}, 'w')"]) != sandbox.PASSED and mine.read_text() == "kept"
    assert box.run(["import os; os.environ['HF_TOKEN']"]) == "failed: KeyError"
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}, 1)"
        assert box.run([connect]) == "failed: ConnectionRefusedError"


def test_a_bubblewrap_that_cannot_isolate_is_refused(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(QuantmillError, match=r"No permissions.*user namespaces"):
        sandbox.Sandbox()


@pytest.mark.parametrize(
    "answer",
    [
        "Sure:\n```python\n{whole}```\nUse it so:\n```python\nassert False\n```",
        "First:\n```\npip install x\n```\n1. Then\n   ```py\n{indented}   ```",
        "<think>```python\ndef has_close_elements(): pass\n```</think>```python\r\n{whole}",
        "```python\n{body}```",
        "{whole}",
    ],
)
def test_code_is_taken_from_a_chat_answer(box, answer):
    body = PROBLEMS[0]["canonical_solution"]
    whole = "def has_close_elements(numbers: List[float], threshold):\n" + body
    indented = "".join("   " + line for line in whole.splitlines(keepends=True))
    text = answer.format(whole=whole, body=body, indented=indented)
    assert outcome(box, PROBLEMS[0], text, prose=True) == sandbox.PASSED
