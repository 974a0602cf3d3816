"""Every stored model tells a newer version from damage."""

import pytest

from quantmill.errors import QuantmillError
from quantmill.records import lock
from quantmill.records.allocation import Allocation
from quantmill.records.catalog import Catalog
from quantmill.release import portable


@pytest.mark.parametrize(
    ("load", "text", "message"),
    [
        (Allocation.load, '{"format_version": 99, "target": "", "tensors": {}, "folds": {}}', "has format version 99"),
        (lock.read, '{"format_version": 99, "new_key": 1}', "has format version 99; upgrade"),
        (Catalog.load, '{"schema_version": 99}', "has schema version 99; upgrade"),
        (portable.read_plan, '{"format_version": 99, "jobs": [], "rows": [], "pins": {}}', "has format version 99"),
        (lock.read, '{"format_version": "two"}', "is damaged .* delete it to pin everything afresh"),
        (Allocation.load, "[1", "is damaged .* delete it and run again"),
    ],
)
def test_a_file_that_cannot_be_opened_says_why(tmp_path, load, text, message):
    (tmp_path / "stored.json").write_text(text)
    with pytest.raises(QuantmillError, match=f"stored.json {message}"):
        load(tmp_path / "stored.json")
