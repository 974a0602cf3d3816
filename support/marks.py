"""These helpers choose which cases of a test `make test` runs."""

import pytest


def slow_except(cases, *quick):
    """Return the cases as parameters, of which all but the `quick` ones are left to `make test-all`."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
