"""What the earlier releases stored must open whole. Only results that a change has made out of date are due."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from quantmill import files, paths
from quantmill.catalog import exports
from quantmill.cli import commands, reproduce_command
from quantmill.errors import QuantmillError
from quantmill.plan import changes, staleness
from quantmill.records import file_history, lock
from quantmill.records.accuracy import Items
from quantmill.records.allocation import Allocation
from quantmill.records.catalog import Catalog
from quantmill.records.jobs import Manifest, Record, Spec
from quantmill.records.release import Release
from quantmill.system import locks
from quantmill.workflow import lifecycle, migration
from support import release, tiny

MODELS = Path("results/models/tiny")
CALIBRATED = ("tuned-Q4_0", "gptq-4bit", "awq-4bit", "asinq-4bit", "adaptive-14bpw", "awq-Q8_0")
PUBLISHED = Path(paths.RELEASE) / "quantmill-catalog"


@pytest.fixture(params=[1, 2], ids=["a1600c3", "ba7b1c3"])
def released(request, here):
    return release.unpack(here, request.param)


@pytest.fixture
def first(here):
    return release.unpack(here, 1)


@pytest.fixture
def second(here):
    return release.unpack(here, 2)


def plan(name="config.yaml"):
    return lifecycle.make_plan([Path(name)])


def assert_holds(new, old, where=""):
    """Later versions may add keys, but must keep every old one with its value."""
    if where.endswith("bytes_saved") and old:  # Sizes now count the publisher's key in the header.
        assert float(new) == pytest.approx(float(old), abs=128), where
    elif where.endswith("command") and new != old:  # Servers now listen on loopback.
        assert new.startswith(old) and "--host 127.0.0.1" in new, where
    elif where.endswith("flags"):  # Folded files now say so.
        assert new == old or "folded" in str(new), where
        assert old in new if isinstance(old, str) else all(flag in new for flag in old), where
    elif isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where}.{key}"
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


def due():
    return {spec.link.title for spec in staleness.assess(plan()).due}


def remade():
    """Return the names of the files that the next run makes anew."""
    return {spec.key.get("variant", "reference") for spec in staleness.assess(plan()).due if spec.kind.format}


def edit_config(change):
    config = yaml.safe_load(Path("config.yaml").read_text())
    change(config)
    Path("config.yaml").write_text(yaml.safe_dump(config))


def contents(folder):
    return {path: path.read_bytes() for path in files.walk(Path(folder))}


def test_the_first_release_keeps_the_files_that_are_still_right(first):
    assert remade() == set(CALIBRATED)
    assert not {title.split()[0] for title in due()} & {"documents", "corpus", "parity", "task_data"}
    assert {title for title in due() if title.startswith("imatrix")} == {"imatrix tiny mine@awq"}  # It is folded anew.
    assert not {"speed tiny Q4_0", "solve tiny reference humaneval"} & due()
    assert {"divergence tiny Q4_0 heldout", "divergence tiny int8 heldout", "task tiny int8 arc_easy"} <= due()


def test_the_second_release_keeps_the_files_that_are_on_the_hub_alone(second):
    assert remade() == {"tuned-Q4_0", "nvfp4"}
    away = {row.name for row in plan().rows if file_history.only_copy(row.file)}
    assert away == {"Q8_0", "Q4_0", "rtn-4bit"}


def test_migrating_changes_no_result_and_happens_once(released):
    before = contents(MODELS)
    expected = due()
    assert {path for path, data in contents(MODELS).items() if data != before[path]} <= {
        *MODELS.glob("custody/*/*.json")
    }
    after = contents("results")
    assert due() == expected and contents("results") == after and not staleness.assess(plan()).damaged


def test_the_plan_says_what_is_out_of_date_and_why(released, capsys):
    commands.plan(["config.yaml"], 2, as_json=True)
    reasons = json.loads(capsys.readouterr().out)["outdated"]
    tuned = {"step": "tuned", "model": "tiny", "variant": "tuned-Q4_0"}
    (why,) = (reason["why"] for reason in reasons if tuned in reason["jobs"])
    assert "folded only on request" in why
    assert not any(job["step"] == "stock" for reason in reasons for job in reason["jobs"])
    commands.plan(["config.yaml"], 2)
    assert f"- {why}\n  calibrate tiny mine, allocate tiny tuned-Q4_0, tuned tiny tuned-Q4_0" in capsys.readouterr().out


def test_the_plan_names_the_files_that_a_run_replaces(first):
    names = ", ".join(f"{name} of tiny" for name in CALIBRATED)
    assert staleness.assess(plan()).replacements() == [f"The run replaces the files of {names}."]


@pytest.mark.parametrize(("step", "name"), [("documents", "mine"), ("task_data", "arc_easy")])
def test_a_source_that_was_read_otherwise_is_due_with_what_was_made_from_it(second, step, name):
    """The record is given another hash, as a reader with a fault would have left."""
    path = Path(f"results/records/{step}/{name}.json")
    record = Record.model_validate_json(path.read_bytes())
    record.model_copy(update={"result": record.result | {"sha256": "0" * 64}}).save(str(path))
    manifest = plan()
    found = changes.outdated(manifest, staleness.assess(manifest).due)
    assert f"{step} {name}" in {job.title for jobs in found.values() for job in jobs}
    assert ("Q4_0" in remade()) == (step == "documents") and "documents heldout" not in due()
    assert ("task tiny reference arc_easy" in due()) == (step == "task_data")


def test_the_lock_keeps_its_pins_and_loses_the_versions_of_methods(released):
    before = json.loads(Path("config.lock.json").read_text())
    plan()
    after = json.loads(Path("config.lock.json").read_text())
    assert "methods" not in after and after["format_version"] == 2
    assert_holds(after, {key: before[key] for key in ("models", "datasets", "engines")})


@pytest.mark.parametrize("writes", [0, 1, 7, 8, 9, 20, 21, 22])
def test_a_migration_that_is_cut_short_goes_on(second, tmp_path_factory, monkeypatch, writes):
    whole = shutil.copytree(second, tmp_path_factory.mktemp("whole") / "project", symlinks=True)
    left, staged = iter(range(writes)), files.staged

    def failing(target):
        if "results" in target.parts and next(left, None) is None:
            raise OSError(28, "No space left on device")
        return staged(target)

    with monkeypatch.context() as patched, pytest.raises(QuantmillError, match=r"No space left.*give it room"):
        patched.setattr(files, "staged", failing)
        plan()
    resumed = due(), contents("results")
    monkeypatch.chdir(whole)
    assert resumed == (due(), contents("results"))


def test_no_record_is_rewritten_beside_a_run(released):
    before = contents("results/records")
    with locks.directory(), pytest.raises(QuantmillError, match="another run is at work"):
        plan()
    assert contents("results/records") == before


def test_a_variant_that_had_left_the_config_is_taken_up_when_it_returns(released):
    whole = Path("config.yaml").read_text()
    edit_config(lambda config: config.update(variants=[{"method": "rtn"}]))
    plan().save()
    Path("config.yaml").write_text(whole)
    assert "Q4_0" not in remade() and "speed tiny Q4_0" not in due()


def test_a_variant_that_returns_is_not_taken_up_if_its_input_was_made_again_meanwhile(second):
    whole = Path("config.yaml").read_text()
    edit_config(lambda config: config.update(variants=[{"method": "stock", "type": "Q5_0"}]))
    manifest = plan()
    matrix = next(spec for spec in manifest.jobs if spec.step == "imatrix")
    other = matrix.link.load(matrix.kind.result).model_copy(update={"tokens": 1})
    matrix.save(other, matrix.link.stored().files, matrix.parents.values())
    Path("config.yaml").write_text(whole)
    assert "Q4_0" in remade() and "Q8_0" not in remade()


def test_a_type_that_reads_no_importance_matrix_keeps_the_file_that_was_made_with_one(first):
    """Release 1's only Q8_0 is folded, so its Q4_0 is relabelled here as that release named a Q8_0."""
    last = Manifest.load()
    made = next(spec for spec in last.jobs if spec.link.title == "stock tiny Q4_0")
    relabelled = Spec.model_validate(made.model_dump() | {"settings": {"type": "Q8_0"}})
    tiny.edit_json(Path(made.link.record), fingerprint=relabelled.link.fingerprint)
    last.model_copy(update={"jobs": [relabelled if spec == made else spec for spec in last.jobs]}).save()
    edit_config(lambda config: config.update(variants=[{"method": "stock", "type": "Q8_0", "name": "Q4_0"}]))
    assert "imatrix" not in {spec.step for spec in plan().jobs} and remade() == set()


def test_a_result_whose_input_was_made_again_is_not_carried_over(second):
    path = Path("results/records/imatrix/tiny/mine.json")
    record = Record.model_validate_json(path.read_bytes())
    record.model_copy(update={"result": record.result | {"tokens": 1}}).save(str(path))
    assert "Q4_0" in remade() and "Q8_0" not in remade()


@pytest.mark.parametrize("name", ["stock/tiny-Q4_0.gguf", "safetensors/tiny-int8/config.json", "corpora/heldout.jsonl"])
def test_damage_from_before_the_migration_is_found(first, name):
    os.truncate(MODELS / name, 0)
    assert len(staleness.assess(plan()).damaged) == 1


def test_a_later_change_redoes_only_the_jobs_that_it_affects(here, monkeypatch):
    release.finished()
    change = changes.Change(
        {"checkpoint": changes.version_of("checkpoint") + 1},
        "INT8 was wrong.",
        covers=lambda spec: spec.settings["method"] == "int8",
    )
    monkeypatch.setattr(changes, "CHANGES", (*changes.CHANGES, change))
    manifest = plan()
    assert remade() == {"int8"} and not migration.migrate(manifest)
    assert all("int8" in title for title in due() - {"catalog", "release"})
    found = changes.outdated(manifest, staleness.assess(manifest).due)
    assert {why: [job.title for job in jobs] for why, jobs in found.items()} == {change.why: ["checkpoint tiny int8"]}


def test_every_stored_file_opens_whole(released):
    def check(opened, path):
        stored = json.loads(path.read_text())
        stored.get("lock", stored).pop("methods", None)
        for row in stored.get("rows", ()):
            (row["variant"] or {}).pop("fold", None)  # It has another meaning now, which the rendered flags test.
        assert_holds(opened.model_dump(mode="json"), stored, str(path))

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
    assert len(items) in (len(manifest.rows), 3 * len(manifest.rows))
    for path in items:
        check(Items.model_validate_json(path.read_bytes()), path)


def test_its_records_give_the_same_catalog(released):
    def read():
        with Path(paths.CATALOG_CSV).open() as file:
            return json.loads(Path(paths.CATALOG_JSON).read_text()) | {"quantmill": None}, list(csv.DictReader(file))

    before = read()
    exports.write(Manifest.load())
    for new, old in zip(read(), before, strict=True):
        assert_holds(new, old)


def test_its_release_is_rendered_again(released, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("rendered"))
    reproduce_command.render(str(released / PUBLISHED))
    new, old = (
        json.loads(path.read_text()) for path in (Path(paths.CATALOG_JSON), released / PUBLISHED / "catalog.json")
    )
    assert_holds(new["variants"], old["variants"])
    folded = {row["name"] for row in new["variants"] if "folded" in [flag["code"] for flag in row["flags"]]}
    assert folded == {"tuned-Q4_0", "nvfp4", "awq-4bit", "awq-Q8_0"} & {row["name"] for row in old["variants"]}
    cards = [
        sorted(path.parent.name for path in top.glob(f"{paths.RELEASE}/*/README.md")) for top in (Path(), released)
    ]
    assert cards[0] == cards[1] != []


def test_sinq_layers_give_the_logits_that_they_gave(first):
    import torch

    from quantmill import loader

    row = next(row for row in plan().rows if row.name == "sinq-4bit")
    probe = row.file.load(row.file.kind.result).probe
    logits = loader.load(row.file.artifact, dtype="float32")(torch.tensor([probe.tokens])).logits
    torch.testing.assert_close(logits[0, :, :: probe.stride], torch.tensor(probe.logits), atol=0.02, rtol=0)
