"""Every private input has a marker in its name and its content, and no byte that is published may have that."""

import json
import shutil

import pytest
import yaml

from quantmill.formats import imatrix
from quantmill.runtimes.llamacpp import importance
from support import items, standin_hub, tiny
from support.project import QuickProject
from support.publishing import TOKEN, reproduce

MARK = "zebulon"
CATALOG = "me/quantmill-catalog"


def marked(seed, sentences):
    return tiny.prose(seed, sentences).replace(".\n", f" {MARK}.\n")


def write_text_and_tasks(run, outside):
    def turns(seed, role):
        return {"messages": [{"role": role, "content": marked(seed, 3)}], f"notes of {MARK}": marked(seed + 99, 1)}

    (run / MARK).mkdir()
    items.write(run / MARK / f"{MARK}-chats.jsonl", [turns(seed, "user" if seed % 9 else "tool") for seed in range(30)])
    (outside / f"{MARK} notes.txt").write_text(marked(1, 60))
    (run / f"{MARK}-unused.txt").write_text(marked(2, 60))
    for name in ("items", "more"):
        items.write(run / MARK / f"{MARK}-{name}.jsonl", items.choices(2, lead=f"{MARK}: "))
    task = {"task": "quiz", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": f"{MARK}/{MARK}-items.jsonl"}}, "description": MARK}
    task |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
    (run / MARK / f"{MARK}.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))


def write_model(target, llama):
    """Write a fine-tune as trainers leave it, with the paths of its base and its data."""
    shutil.copytree(llama, target)
    tiny.edit_json(target / "config.json", _name_or_path=f"/workspace/{MARK}")
    card = f"---\nlicense: mit\nbase_model: /workspace/{MARK}\ndatasets: [data/{MARK}.jsonl]\n---\n"
    (target / "README.md").write_text(card)
    return str(target)


@pytest.fixture(scope="module")
def hub():
    with standin_hub.serve(writer=TOKEN) as served:
        yield served


@pytest.fixture(scope="module")
def made(tmp_path_factory, hub, llama, llama_gguf, pytestconfig):
    top = tmp_path_factory.mktemp("privacy")
    (run := top / f"run of {MARK}").mkdir()
    write_text_and_tasks(run, top)
    shutil.copy(llama_gguf, run / f"{MARK}-rival.gguf")
    (run / f"{MARK}.jinja").write_text(tiny.TEMPLATE)
    (run / f"{MARK}-types.txt").write_text(f"ffn_down=Q8_0  # for {MARK}\n")
    model = {"source": write_model(top / f"{MARK}-model", llama), "name": "tiny", "chat_template": f"{MARK}.jinja"}
    texts = {"learn": f"{MARK}/{MARK}-chats.jsonl", "check": f"../{MARK} notes.txt", "spare": f"{MARK}-unused.txt"}
    config = {
        "models": [model],
        "corpora": {name: {"sources": [{"path": path}], "samples": 4, "length": 64} for name, path in texts.items()},
        "calibration": "learn",
        "variants": [{"method": "stock", "type": "Q4_0"}],
        "evaluate": {"divergence": ["check"], "speed": False, "chat": False},
        "engine": {"path": pytestconfig.getoption("engine")},
    }
    project = QuickProject(run, config, hub.environment(top) | {"HF_TOKEN": TOKEN})
    project.run()
    measured = imatrix.read(run / "results/models/tiny/imatrix/learn.gguf").entries
    entries = {name: [sums[None], counts] for name, (sums, counts) in measured.items()}
    importance.write(run / f"{MARK}-matrix.gguf", entries, f"{MARK}.txt", 4, 64)
    shutil.copy(run / "results/catalog/catalog.json", run / f"{MARK}-speeds.json")
    config["variants"] += [
        {"method": "stock", "type": "Q4_0", "imatrix": f"{MARK}-matrix.gguf", "tensor_types": f"{MARK}-types.txt"},
        {"method": "int8", "name": "int8"},
        {"method": "existing", "source": f"{MARK}-rival.gguf", "name": "theirs"},
    ]
    config["evaluate"]["tasks"] = [{"name": "quiz", "include": f"{MARK}/{MARK}.yaml"}]
    config |= {"catalog": {"speeds": [f"{MARK}-speeds.json"]}}
    config |= {"publish": {"owner": "me", "upload": True, "private": False}}
    project.run()
    return project


def leaks(files):
    """List the files that have the marker in their name or their bytes, in any letter case."""
    return sorted(name for name, data in files if MARK.encode() in (name.encode() + data).lower())


def test_nothing_of_the_users_reaches_the_hub_or_the_release(made, hub):
    top = made.folder / "results/release"
    released = [(str(path.relative_to(top)), path.read_bytes()) for path in top.rglob("*") if path.is_file()]
    ours = [(repo, files) for (repo, _), files in hub.commits.items() if repo.startswith("me/")]
    sent = [(f"{repo}/{name}", data) for repo, files in ours for name, data in files.items()]
    expected = {"me/tiny-GGUF/tiny-custom-Q4_0.gguf", "me/tiny-int8/config.json", f"{CATALOG}/records.jsonl"}
    assert expected <= dict(sent).keys()
    assert leaks([*released, *sent, *hub.blobs.items()]) == []
    for corpus in ("learn", "check"):
        window = json.loads((made.folder / f"results/models/tiny/corpora/{corpus}.jsonl").read_text().splitlines()[0])
        tokens = json.dumps(window["tokens"][:12])[1:-1].replace(" ", "").encode()
        assert not [name for name, data in released + sent if tokens in b"".join(data.split())]
    assert "chat template rejected" in " ".join(made.catalog["warnings"])
    assert "the corpus learn gave warnings" in " ".join(json.loads(hub.files(CATALOG)["catalog.json"])["warnings"])


def test_reproduce_names_what_it_lacks_and_the_publisher_needs_to_name_nothing(made, tmp_path):
    elsewhere = made.env | {"QUANTMILL_CACHE": str(tmp_path / "cache")}
    refusal = reproduce(tmp_path / "again", elsewhere, CATALOG, status=1)
    for line in (
        '--input "inputs/tiny=PATH"  for the weights of tiny',
        '--input "inputs/theirs.gguf=PATH"  for the file of theirs',
        '--input "inputs/learn.jsonl=PATH"  for text of the corpus learn, which is not shared',
        '--input "inputs/quiz.yaml=PATH"  for the YAML of the task quiz',
    ):
        assert line in refusal
    reproduce(tmp_path / "again", made.env, CATALOG, "--dry-run")
    again = QuickProject(tmp_path / "again", yaml.safe_load((tmp_path / "again/config.yaml").read_text()), made.env)
    again.run("--until", "corpus", "task_data")
    for record in ("corpus/tiny/learn", "corpus/tiny/check", "task_data/quiz"):
        paths = (project.folder / f"results/records/{record}.json" for project in (made, again))
        assert len({json.loads(path.read_text())["result"]["sha256"] for path in paths}) == 1


def test_shared_text_goes_out_and_a_run_takes_it_back_with_a_warning(made, hub):
    made.config["publish"] |= {"share": ["learn", "check", "quiz"], "withhold": ["check"]}
    planned = made.command("quantmill", "plan")
    assert f"me/tiny-int8, {CATALOG}, which will be public" in planned
    assert "the text of learn" in planned and "leaves out the text and file names of check" in planned
    made.run()
    assert {"corpora/tiny/learn.jsonl", f"definitions/tasks/quiz/{MARK}.yaml"} <= {*leaks(hub.files(CATALOG).items())}
    assert not [name for name, data in hub.files(CATALOG).items() if "check" in name or b" notes.txt" in data]
    made.config["publish"]["share"] = []
    made.run()
    assert leaks(hub.files(CATALOG).items()) == [] and "in the repository's history" in made.output
