"""What the first release stored must open whole, and must not be made again."""

import csv
import json
from pathlib import Path

import pytest

from quantmill import paths
from quantmill.catalog import writing
from quantmill.cli import commands, reproducing
from quantmill.config import expansion, matrix, reading
from quantmill.errors import QuantmillError
from quantmill.plan import staleness
from quantmill.records import lock
from quantmill.records.accuracy import Items
from quantmill.records.allocation import Allocation
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest
from quantmill.records.release import Release
from quantmill.workflow import lifecycle
from support import release, tiny

PUBLISHED = Path(paths.RELEASE) / "quantmill-catalog"


@pytest.fixture
def released(here):
    return release.unpack(here)


def plan(name="config.yaml"):
    return lifecycle.make_plan([Path(name)])


def assert_holds(new, old, where=""):
    """Later versions may add keys, but must keep every old one with its value."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where}.{key}"
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


@pytest.mark.parametrize("name", ["config.yaml", "gguf-source.yaml", "defaults.yaml"])
def test_every_job_keeps_its_fingerprint_and_the_lock_is_left_alone(released, name):
    locked = paths.lock_for(Path(name)).read_bytes()
    found = {spec.link.record: spec.link.fingerprint for spec in plan(name).jobs}
    assert found == json.loads(Path("fingerprints.json").read_text())[name]
    assert paths.lock_for(Path(name)).read_bytes() == locked


@pytest.mark.parametrize("case", json.loads(Path(__file__).with_name("defaults.json").read_text()), ids=["few", "all"])
def test_defaults_stay_because_fingerprints_leave_them_out(case):
    config = reading.parse(case["written"])
    assert_holds(config.model_dump(mode="json"), case["config"])
    assert_holds([variant.model_dump(mode="json") for variant in expansion.variants(config)], case["variants"])
    assert_holds({k: v.model_dump(mode="json") for k, v in matrix.used_corpora(config).items()}, case["corpora"])


def test_nothing_is_due(released):
    assert staleness.assess(plan()) == staleness.Assessment([], [])


def test_every_stored_file_opens_whole(released):
    def check(opened, path):
        assert_holds(opened.model_dump(mode="json"), json.loads(path.read_text()), str(path))

    manifest = Manifest.load()
    for spec in manifest.jobs:
        stored = json.loads(Path(spec.link.record).read_text())["result"]
        assert_holds(spec.link.load(spec.kind.result).model_dump(mode="json"), stored, spec.link.record)
    check(manifest, Path(paths.MANIFEST))
    check(lock.read(Path("config.lock.json")), Path("config.lock.json"))
    check(Release.load(PUBLISHED), PUBLISHED / "release.json")
    check(Catalog.load(Path(paths.CATALOG_JSON)), Path(paths.CATALOG_JSON))
    (allocation,) = Path().glob("results/models/tiny/tuned/*.allocation.json")
    check(Allocation.load(allocation), allocation)
    items = [*Path().glob("results/models/tiny/tasks/*/*.json"), *Path().glob("results/models/tiny/code/*/*.json")]
    assert len(items) == 3 * len(manifest.rows)
    for path in items:
        check(Items.model_validate_json(path.read_bytes()), path)


def test_its_records_give_the_same_catalog(released):
    def read():
        with Path(paths.CATALOG_CSV).open() as file:
            return json.loads(Path(paths.CATALOG_JSON).read_text()) | {"quantmill": None}, list(csv.DictReader(file))

    before = read()
    writing.write(plan())
    for new, old in zip(read(), before, strict=True):
        assert_holds(new, old)


def test_its_release_is_rendered_again(released, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("rendered"))
    reproducing.render(str(released / PUBLISHED))
    new, old = (
        json.loads(path.read_text()) for path in (Path(paths.CATALOG_JSON), released / PUBLISHED / "catalog.json")
    )
    assert_holds(new["variants"], old["variants"])
    cards = [
        sorted(path.parent.name for path in top.glob(f"{paths.RELEASE}/*/README.md")) for top in (Path(), released)
    ]
    assert cards[0] == cards[1] != []


def test_its_sinq_layers_give_the_logits_that_they_gave(released):
    import torch

    from quantmill import loader

    row = next(row for row in plan().rows if row.name == "sinq-4bit")
    probe = row.file.load(row.file.kind.result).probe
    logits = loader.load(row.file.artifact, dtype="float32")(torch.tensor([probe.tokens])).logits
    torch.testing.assert_close(logits[0, :, :: probe.stride], torch.tensor(probe.logits), atol=0.02, rtol=0)


def test_a_better_method_is_taken_up_only_on_request(released, capsys):
    Path("config.lock.json").unlink()
    assert not staleness.assess(plan()).due
    commands.pin(["config.yaml"], update=True)
    assert "tuned: version 2" in (printed := capsys.readouterr().out) and "; rebuilding tuned-Q4_0\n" in printed
    assert {spec.key.get("variant") for spec in staleness.assess(plan()).due} == {"tuned-Q4_0", None}
    tiny.edit_json(Path("config.lock.json"), methods={"tuned": 1})
    assert not staleness.assess(plan()).due
    tiny.edit_json(Path("config.lock.json"), methods={"tuned": 99})
    with pytest.raises(QuantmillError, match="version 99 of tuned; upgrade"):
        plan()
