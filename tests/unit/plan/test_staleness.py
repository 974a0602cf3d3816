"""The table of reruns, asked of a finished project without running anything."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from quantmill import files
from quantmill.plan import staleness
from quantmill.records import integrity
from quantmill.workflow import lifecycle
from support import release, tiny

OUTPUTS = {"catalog", "release"}
MODELS = Path("results/models/tiny")
STOCK = MODELS / "stock/tiny-Q4_0.gguf"


def plan():
    return lifecycle.make_plan([Path("config.yaml")])


def redo(manifest, *titles):
    """Write the records of these jobs again, as if they had run."""
    for spec in manifest.jobs:
        if spec.link.title in titles:
            spec.save(spec.link.load(spec.kind.result), integrity.hashes(spec.link), manifest.parents_of(spec))


@pytest.fixture
def project(here):
    release.finished()
    return here


def due(**options):
    return {spec.link.title for spec in staleness.assess(plan(), **options).due}


def measured(variant):
    kinds = ["divergence {} heldout", "speed {}", "long_context {} q8_0", "chat {}", "task {} arc_easy"]
    kinds += ["header {}", "solve {} humaneval", "execute {} humaneval"]
    return {kind.format(f"tiny {variant}") for kind in kinds}


def edit_config(change):
    config = yaml.safe_load(Path("config.yaml").read_text())
    change(config)
    Path("config.yaml").write_text(yaml.safe_dump(config))


def snapshot():
    return {path: path.read_bytes() for path in files.walk(Path("results"))}


def test_touching_reordering_and_copying_redo_nothing(project):
    assert due() == set()
    edit_config(lambda config: None)
    for index, path in enumerate(files.walk(project)):
        os.utime(path, (10**9 - index, 10**9 - index))
    assert due() == set()


def test_an_added_variant_runs_only_its_own_jobs(project):
    edit_config(lambda config: config["variants"].append({"method": "stock", "type": "Q8_0"}))
    assert due() == {"stock tiny Q8_0", *measured("Q8_0"), *OUTPUTS}


def test_an_edited_evaluation_set_is_only_scored_again(project):
    Path("heldout.txt").write_text(tiny.prose(9, 80))
    kinds = {"documents", "corpus", "overlap", "reference_scores", "divergence", "long_context"}
    assert {title.split()[0] for title in due()} == kinds | OUTPUTS and not {
        "corpus tiny mine",
        "documents mine",
    } & due()


def test_an_edited_calibration_set_leaves_alone_what_was_not_made_with_it(project):
    Path("notes.txt").write_text(tiny.prose(9, 80))
    jobs = due()
    remade = {title.split()[2] for title in jobs if title.split()[0] in ("stock", "tuned", "checkpoint")}
    assert remade == {"Q4_0", "tuned-Q4_0", "gptq-4bit", "awq-4bit", "asinq-4bit", "adaptive-14bpw", "awq-Q8_0"}
    assert not any("reference" in title or title.startswith(("convert", "parity")) for title in jobs)


def test_an_edited_task_is_run_again_on_each_file(project):
    Path("items.jsonl").write_text("".join(Path("items.jsonl").read_text().splitlines(keepends=True)[1:]))
    assert due() == {"task_data arc_easy", *(f"task tiny {row.name} arc_easy" for row in plan().rows), *OUTPUTS}


def test_a_gate_redoes_only_the_catalog(project):
    edit_config(lambda config: config["gates"].update(max_kld=0.5))
    assert due() == OUTPUTS


def test_another_engine_redoes_everything_but_the_downloads(project):
    edit_config(lambda config: config.update(engine={"cuda": False}))
    jobs = due()
    kept = {spec.step for spec in plan().jobs if spec.link.title not in jobs}
    assert kept == {"documents", "task_data", "download"}


def test_a_restored_backup_is_not_current_once_its_corpus_was_edited(project):
    shutil.copytree("results", "backup", symlinks=True)
    Path("notes.txt").write_text(tiny.prose(9, 80))
    expected = due()
    shutil.rmtree("results")
    shutil.copytree("backup", "results", symlinks=True, copy_function=shutil.copyfile)
    assert due() == expected and "stock tiny Q4_0" in expected


def test_a_deleted_intermediate_comes_back_only_for_a_job_that_needs_it(project):
    shutil.rmtree(MODELS / "statistics")
    (MODELS / "scores/heldout.bin").write_bytes(b"cut")
    assert due() == set()
    edit_config(lambda config: config["variants"].append({"method": "tuned", "bpw": 9}))
    assert "calibrate tiny mine" in due() and not measured("tuned-Q4_0") & due()


def test_a_forced_job_redoes_what_follows_from_it_also_after_an_interruption(project):
    assert due(is_forced=lambda job: job.title == "stock tiny Q4_0") == {"stock tiny Q4_0", *measured("Q4_0"), *OUTPUTS}
    STOCK.write_bytes(b"another file")
    redo(plan(), "stock tiny Q4_0")
    assert due() == {*measured("Q4_0"), *OUTPUTS}


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def without_field(path):
    stored = json.loads(path.read_text())
    del stored["result"]["bytes"]
    path.write_text(json.dumps(stored))


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "one bit": flip,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_made_and_measured_again_and_asking_deletes_nothing(project, damage):
    damage(STOCK)
    before, found = snapshot(), staleness.assess(plan())
    assert {spec.link.title for spec in found.due} == {"stock tiny Q4_0", *measured("Q4_0"), *OUTPUTS}
    assert found.warnings() == [f"{STOCK} has changed since its job ran, so the job `stock tiny Q4_0` runs again"]
    assert snapshot() == before


def test_every_kind_of_output_is_watched(project):
    assert due() == set()
    manifest = plan()
    for job in {spec.step: spec.link for spec in manifest.jobs if spec.link.artifacts}.values():
        if job.is_intermediate or job.kind.editable:
            continue
        path = integrity.files_of(job)[-1]
        original = path.read_bytes()
        flip(path)
        assert job in [damaged for damaged, _ in staleness.assess(manifest).damaged], job.step
        path.write_bytes(original)


def test_a_damaged_reference_is_converted_again_and_its_variants_stay(project):
    flip(MODELS / "tiny-reference.gguf")
    assert due() == {"convert tiny", *OUTPUTS}


@pytest.mark.parametrize("damage", [DAMAGE["cut"], without_field, lambda path: path.write_text("[]")])
def test_a_damaged_record_is_named_and_its_job_redone(project, damage):
    damage(record := Path("results/records/stock/tiny/Q4_0.json"))
    assert staleness.assess(plan()).warnings() == [f"{record} is damaged, so the job `stock tiny Q4_0` runs again"]
    assert "stock tiny Q4_0" in due()


def test_a_figure_that_was_edited_in_a_record_is_measured_again(project):
    stored = json.loads((record := Path("results/records/divergence/tiny/Q4_0/heldout.json")).read_text())
    tiny.edit_json(record, result=stored["result"] | {"kld": 0.0})
    assert due() == {"divergence tiny Q4_0 heldout", *OUTPUTS}


def test_an_edited_card_is_no_damage_and_only_renews_the_release(project):
    assert due() == set()
    Path("results/release/tiny-GGUF/README.md").write_text("My own words.")
    assert due() == {"release"} and not staleness.assess(plan()).damaged


def test_an_edited_header_redoes_only_the_checks_that_read_it(project):
    def redone(**keys):
        edit_config(lambda config: config.update(models=[model | keys]))
        jobs = due() - OUTPUTS
        assert not any("reference" in title or "existing" in title for title in jobs)
        return {title.split()[0] for title in jobs if "tiny Q4_0" in title}, {t.split()[0] for t in jobs if "int8" in t}

    (model,) = plan().config["models"]
    Path("new.jinja").write_text(tiny.TEMPLATE + " ")
    tasks = {"task", "solve", "execute"}
    assert redone(metadata={"general.name": "Mine"}) == ({"header"}, set())
    assert redone(chat_template="new.jinja") == ({"header", "chat"}, {"header", "chat"})
    assert redone(metadata={"tokenizer.ggml.eos_token_id": 1}) == ({"header", "chat", "long_context", *tasks}, set())
    assert redone(metadata={"llama.rope.freq_base": 5e5})[0] == {title.split()[0] for title in measured("")}


def test_a_large_file_is_hashed_only_when_its_stamp_changes_or_on_request(here, monkeypatch):
    monkeypatch.setenv("QUANTMILL_CACHE", str(here / "cache"))
    (path := here / "large").write_bytes(bytes(2**21))
    files.remember(path, noted := "0" * 64)
    assert files.digests([path]) == [noted]
    assert files.digests([path], again=True) == files.digests([path]) == [files.sha256(path)]
    before = path.stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert files.digests([path]) == [files.sha256(path)]
