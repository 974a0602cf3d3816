"""`reproduce` says what has changed since a release was published."""

from support import release
from support.publishing import reproduce


def test_the_changed_method_is_named_before_anything_is_made(tmp_path):
    old = release.unpack(tmp_path / "old")
    given = [f"--input={name}={old / name}" for name in ("tiny", "theirs.gguf", "items.jsonl", "code.jsonl")]
    catalog = old / "results/release/quantmill-catalog"
    output = reproduce(tmp_path / "again", {}, catalog, "--no-measure", "--trust", "--dry-run", *given)
    (line,) = (line for line in output.splitlines() if line.startswith("- Tuned files"))
    assert "(method tuned)" in line and "(method stock)" not in line
