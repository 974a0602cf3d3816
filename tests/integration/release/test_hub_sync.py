"""Publishing a finished release to a stand-in for the Hub."""

from pathlib import Path

import pytest

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.records.jobs import Manifest
from quantmill.records.release import Release
from quantmill.release import audience, folders, hub_sync, origin, portable, sums
from support import standin_hub
from support.project import QuickProject, small_config

REPO, CATALOG = "someone/tiny-GGUF", "someone/quantmill-catalog"


@pytest.fixture(scope="module")
def made(tmp_path_factory, llama, pytestconfig):
    config = small_config(llama, [{"method": "stock", "type": "Q8_0"}], divergence=False, publish={"owner": "someone"})
    config |= {"models": [{"source": str(llama), "name": "tiny"}], "engine": {"path": pytestconfig.getoption("engine")}}
    (project := QuickProject(tmp_path_factory.mktemp("uploading"), config)).run()
    return project


@pytest.fixture
def hub(made, monkeypatch, tmp_path):
    monkeypatch.chdir(made.copy(tmp_path / "run").folder)
    with standin_hub.serve() as served:
        cache = files.cache_dir()
        served.receive(monkeypatch, tmp_path)
        monkeypatch.setenv("QUANTMILL_CACHE", str(cache))
        served.writer = "hf_writer"
        monkeypatch.setenv("HF_TOKEN", served.writer)
        served.push("lab/tiny", {})
        yield served


def planned(source="lab/tiny", **keys):
    """Return the plan as if its model came from this repository of the Hub, or from this folder."""
    manifest, is_local = Manifest.load(), isinstance(source, Path)
    pin = manifest.pins["tiny"].model_copy(update={"source": str(source), "commit": None if is_local else "0" * 40})
    config = manifest.config | {"publish": manifest.config["publish"] | keys}
    return manifest.model_copy(update={"pins": {"tiny": pin}, "config": config})


def publish(source="lab/tiny", *, terms=False, **keys):
    """Upload the release, and return the warnings."""
    manifest = planned(source, **keys)
    release = next(spec.link for spec in manifest.jobs if spec.step == "release").load(Release)
    front_matter = {"extra_gated_prompt": "Be kind"} if terms else {}
    repos = [repo.model_copy(update={"front_matter": front_matter}) for repo in release.repos]
    return " ".join(hub_sync.send(manifest, release.model_copy(update={"repos": repos})).warnings)


def folder_with(name, text):
    Path("local").mkdir(exist_ok=True)
    Path("local", name).write_text(text)
    return Path("local")


@pytest.mark.parametrize(
    ("is_local", "is_hidden", "setting", "expected"),
    [
        (False, False, None, False),
        (False, True, None, True),
        (True, False, None, True),
        (True, False, False, False),
        (False, True, False, False),
        (False, False, True, True),
    ],
)
def test_repositories_are_as_private_as_their_source_and_the_notice_says_so(
    hub, is_local, is_hidden, setting, expected
):
    hub.private["lab/tiny"], source = is_hidden, folder_with("a.txt", "") if is_local else "lab/tiny"
    said = audience.notice(planned(source, private=setting))[0]
    assert f"{REPO}, {CATALOG}, which will be {'private' if expected else 'public'}" in said
    publish(source, private=setting)
    assert (hub.private[REPO], hub.private[CATALOG]) == (expected, expected)


def test_a_local_adapter_of_a_public_model_is_private(hub):
    manifest = planned()
    assert not audience.is_private(manifest, "tiny")
    manifest.adapters["tiny"] = planned(folder_with("a.txt", "")).pins["tiny"]
    assert audience.is_private(manifest, "tiny") and audience.is_private(manifest, None)


def test_nothing_private_goes_to_a_repository_that_is_public(hub):
    publish()
    hub.push(REPO, {name: data for name, data in hub.files(REPO).items() if not name.endswith(".gguf")})
    hub.private["lab/tiny"], heads, seen = True, dict(hub.heads), []
    with pytest.raises(QuantmillError, match=r"is public, but .* `publish.private: true` to make the repository"):
        publish()
    hub.settings_status = 403
    with pytest.raises(QuantmillError, match="refuses this token"):
        publish(private=True)
    assert hub.heads == heads
    hub.settings_status, hub.on_write = 200, lambda: seen.append(hub.private[REPO])
    assert f"{REPO} was public, so others may have copies" in publish(private=True)
    assert {*seen} == {True} and hub.private[CATALOG] and "tiny-Q8_0.gguf" in hub.files(REPO)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("README.md", "---\nbase_model: lab/tiny\n---\n", "manual"),
        ("README.md", "---\nbase_model: [lab/unknown, /lost/base, lab/tiny]\n---\n", "manual"),
        ("README.md", "---\nbase_model: [lab/unknown, /lost/base, local]\n---\n", False),
        ("config.json", '{"_name_or_path": "/cache/models--lab--tiny/snapshots/abc"}', "manual"),
    ],
)
def test_a_local_fine_tune_is_gated_if_its_base_is(hub, name, text, expected):
    hub.gates["lab/tiny"] = "auto"
    publish(folder_with(name, text), private=False)
    assert hub.gates.get(REPO, False) == expected and not hub.private[REPO]


def test_a_private_datasets_id_is_not_published(hub):
    for name in ("lab/open", "lab/secret"):
        hub.push(name, {})
    hub.private["lab/secret"], manifest = True, planned()
    lock = manifest.lock.model_copy(update={"datasets": {"lab/open@main": "a", "lab/secret@v1": "b"}})
    corpora = {"mix": {"sources": [{"dataset": "lab/open"}, {"dataset": "lab/secret@v1"}]}}
    config = manifest.config | {"corpora": manifest.config["corpora"] | corpora}
    manifest = manifest.model_copy(update={"lock": lock, "config": config})
    renamed = portable.Portable(manifest.parsed_config(), lock, audience.private_datasets(manifest))
    exported = renamed.export(manifest, Path("records.jsonl"))
    assert exported.config["corpora"]["mix"]["sources"] == [{"dataset": "lab/open"}, {"dataset": "./inputs/mix-2"}]
    assert exported.lock.datasets == {"lab/open@main": "a"} and "secret" not in Path("records.jsonl").read_text()


def test_text_that_lies_in_the_release_unshared_stops_it(hub):
    files.write_text(Path("results/release/quantmill-catalog/corpora/tiny/chats.jsonl"), "Edited by hand")
    with pytest.raises(QuantmillError, match=r"chats.jsonl is text that `publish.share` does not name"):
        folders.write(Manifest.load())


def test_a_switch_of_the_sources_card_stays_a_switch(hub):
    source = folder_with("README.md", "---\nextra_gated_eu_disallowed: true\nlanguage: no\n---\n")
    manifest = planned(source)
    manifest.edits["tiny"] = manifest.edits["tiny"].model_copy(update={"source": manifest.pins["tiny"]})
    assert origin.read(manifest, "tiny")[0] == {"extra_gated_eu_disallowed": True, "language": "no"}


def test_a_full_quota_is_not_blamed_on_the_token(hub):
    hub.refusal = "Private repository storage limit reached"
    with pytest.raises(QuantmillError, match=rf"has no room for {REPO} \(Private repository storage limit reached"):
        publish()


@pytest.mark.parametrize(
    ("source", "setting", "terms", "expected"),
    [
        ("lab/tiny", "auto", False, "auto"),
        ("lab/tiny", "manual", True, "manual"),
        ("lab/tiny", False, True, "auto"),
        ("lab/tiny", False, False, False),
        (Path(), False, True, "manual"),
    ],
)
def test_a_release_is_gated_like_its_source_before_any_weights_go_up(hub, source, setting, terms, expected):
    hub.gates["lab/tiny"] = setting
    publish(source, terms=terms)
    assert {gate for _, repo, gate in hub.history if repo == REPO} == {expected and "manual"}
    assert hub.gates.get(REPO, False) == expected and CATALOG not in hub.gates


def test_a_repository_that_is_up_already_is_gated_and_a_gated_one_is_left_alone(hub, capsys):
    publish()
    hub.gates["lab/tiny"] = "auto"
    hub_sync.publish(planned(), confirmed=False)
    assert "gate it with automatic approval" in capsys.readouterr().out and REPO not in hub.gates
    publish()
    assert hub.gates[REPO] == "auto"
    hub.gates[REPO] = "manual"
    publish()
    assert hub.gates[REPO] == "manual"


def test_nothing_goes_up_if_the_gating_is_unknown_or_cannot_be_set(hub):
    with pytest.raises(QuantmillError, match="until it is known whether lab/gone is gated"):
        publish("lab/gone")
    hub.gates["lab/tiny"], hub.settings_status = "auto", 403
    with pytest.raises(QuantmillError, match=f"refuses this token for {REPO}"):
        publish()
    assert not hub.history


def test_many_shards_take_few_commits(hub):
    folder = Path("results/release/tiny-GGUF")
    for number in range(60):
        (folder / f"model-{number}.safetensors").write_text(str(number))
    (folder / "SHA256SUMS").unlink()
    sums.write(folder)
    publish()
    assert hub.history.count(("commit", REPO, False)) == 3
    assert {path.name: path.read_bytes() for path in folder.iterdir()}.items() <= hub.files(REPO).items()


def test_a_card_that_was_edited_on_the_hub_stays_until_it_is_deleted_there(hub):
    publish()
    hub.push(REPO, hub.files(REPO) | {"README.md": b"My own words."})
    assert "was edited on the Hub" in publish() and hub.files(REPO)["README.md"] == b"My own words."
    hub.push(REPO, {name: data for name, data in hub.files(REPO).items() if name != "README.md"})
    publish()
    assert hub.files(REPO)["README.md"] == Path("results/release/tiny-GGUF/README.md").read_bytes()
