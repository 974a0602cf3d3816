import errno
import fcntl
import os

import pytest
from filelock import Timeout

from quantmill.errors import QuantmillError
from quantmill.system import locks


def test_a_lock_excludes_others_until_it_is_released(here):
    with locks.acquire(here / "lock"), pytest.raises(Timeout):
        locks.acquire(here / "lock", blocking=False)
    with locks.acquire(here / "lock", blocking=False) as lock:
        assert lock.is_locked


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_refused(here, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(QuantmillError, match=f"the file system of {here}.* has no locks"):
        locks.claim_job("record")
