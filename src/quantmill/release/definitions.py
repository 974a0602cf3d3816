"""A published catalog carries the small files that its config names: templates, lists of types and shared tasks' YAML.

It also carries the importance matrices that the user brought. The other local files, such as a task's data, are only
named, and only if they are shared.
"""

import copy
from pathlib import Path
from typing import Any, NamedTuple

from quantmill import files
from quantmill.config import matrix, type_lists
from quantmill.config.accuracy import Task
from quantmill.config.expansion import Variant
from quantmill.config.metadata import AUTHOR_KEY
from quantmill.evaluate.tasks import index, local
from quantmill.plan import extras
from quantmill.records.jobs import Manifest, Row
from quantmill.records.release import CARD_TEMPLATE, DEFINITIONS
from quantmill.release import audience, inputs
from quantmill.schema import fingerprint


class Definitions(NamedTuple):
    texts: dict[str, bytes]  # These are keyed by their paths in the catalog's folder.
    includes: dict[str, str]  # This gives the new `include` of each task whose YAML is carried.
    task_inputs: list[str]  # The tasks need these local files too.
    unnamed: list[str]  # They also need these, whose names only a YAML that is not shared gives.
    warnings: list[str]


def gather(manifest: Manifest) -> Definitions:
    config, found = manifest.parsed_config(), Definitions({}, {}, [], [], [])
    assert config.publish
    for model, edits in manifest.edits.items():
        if edits.template:
            found.texts[_template(model)] = edits.template.encode()
    if (card := extras.card_template(config.publish)) is not None:
        found.texts[CARD_TEMPLATE] = card.encode()
    for name, task in matrix.tasks(config).items():
        found.task_inputs.extend(task.data.values())
        if task.include:
            _add_task(found, name, task, is_shared=name in audience.shared_tasks(config))
    return found


def _template(model: str) -> str:
    return f"{DEFINITIONS}/templates/{model}.jinja"


def _add_task(found: Definitions, name: str, task: Task, *, is_shared: bool) -> None:
    definition, include = index.define(task), Path(str(task.include)).expanduser().absolute()
    data = [] if local.locations(task, definition) else local.files_of(task, definition)
    root = (include if include.is_dir() else include.parent).resolve()
    code = [Path(path).resolve() for path in definition.all("code_files")]
    fixed = [path for path in data if inputs.leaves_directory(str(path))]
    data = [path for path in data if path not in fixed]
    if not is_shared:
        found.task_inputs.append(str(task.include))
        found.unnamed.extend(map(str, data))
        return
    if fixed:
        found.warnings.append(
            f"the task {name} reads {fixed[0].name} from outside the run's directory, so others must edit its YAML to "
            "reproduce it; give it a relative path, or name the file with `data`"
        )
    if code and not fixed and all(path.is_relative_to(root) for path in code):
        place = Path(DEFINITIONS, "tasks", name)
        found.texts.update({str(place / path.relative_to(root)): path.read_bytes() for path in code})
        found.includes[name] = str(place if include.is_dir() else place / include.resolve().name)
    else:
        found.task_inputs.append(str(task.include))
        data = [
            path
            for path in data
            if inputs.leaves_directory(str(task.include)) or not path.absolute().is_relative_to(include)
        ]
    found.task_inputs.extend(map(str, data))


def write(found: Definitions, manifest: Manifest, config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Put the definitions in the catalog's folder, and return the exported `config` as it refers to them."""
    for name, content in found.texts.items():
        with files.staged(folder / name) as part:
            part.write_bytes(content)
    config = copy.deepcopy(config)
    for model, (name, edits) in zip(config["models"], manifest.edits.items(), strict=True):
        if edits.template:
            model["chat_template"] = _template(name)
        if AUTHOR_KEY in edits.metadata:  # A rebuild has no `publish` key to take the name from.
            model["metadata"] = {AUTHOR_KEY: edits.metadata[AUTHOR_KEY]} | model.get("metadata", {})
    for task in config.get("evaluate", {}).get("tasks", ()):
        if include := found.includes.get(task.get("alias") or task["name"]):
            task["include"] = include
    for row in manifest.rows:
        if row.variant:
            _carry_given(row, row.variant, config, folder)
    return config


def _carry_given(row: Row, variant: Variant, config: dict[str, Any], folder: Path) -> None:
    """Carry a stock variant's matrix and list of types, and make its entry in `config` name the copies."""
    carried = {}
    if row.imatrix and row.imatrix.is_done():  # The user's own file names the text that it was measured on.
        carried["imatrix"] = f"{DEFINITIONS}/matrices/{row.model}/{row.imatrix.key['corpus']}.gguf"
        files.copy(row.imatrix.artifact, folder / carried["imatrix"])
    if variant.tensor_types:
        text = type_lists.text_of(variant.type_rules)
        carried["tensor_types"] = f"{DEFINITIONS}/types/{fingerprint(text)[:12]}.txt"
        files.write_text(folder / carried["tensor_types"], text)
    if carried:
        (config if variant.owner is None else config["models"][variant.owner])["variants"][variant.entry] |= carried
