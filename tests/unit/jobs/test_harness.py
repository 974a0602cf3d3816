"""These tests cover the environment that a job runs in."""

import os
import signal
import sys

import pytest

from quantmill.jobs import harness
from quantmill.records.jobs import Spec


@pytest.mark.parametrize(
    ("step", "chosen", "shortened"),
    [("stock", {}, True), ("stock", {"OMP_WAIT_POLICY": "active"}, False), ("speed", {}, False)],
)
def test_threads_spin_briefly_unless_the_user_chose_or_speed_is_measured(here, monkeypatch, step, chosen, shortened):
    spec = Spec(step=step, version=1, key={"model": "m", "variant": "v"}, settings={}, parents={})
    monkeypatch.setattr(os, "environ", dict(chosen))
    monkeypatch.setattr(sys, "argv", ["job", spec.to_json()])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(harness, "_log_to", lambda _path: None)
    monkeypatch.setattr(harness, "run", lambda _job: None)
    harness.main()
    assert ("GOMP_SPINCOUNT" in os.environ) == ("KMP_BLOCKTIME" in os.environ) == shortened
