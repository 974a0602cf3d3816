"""This program reads task YAMLs, lm-eval's or a user's, into the entries of `index`. None of their code runs."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from quantmill import files
from quantmill.config import syntax
from quantmill.corpus.rows import TABLES
from quantmill.corpus.values import strings
from quantmill.errors import QuantmillError, one_line
from quantmill.evaluate.tasks.index import HUB_FILE, IndexEntry, builtin_folder, yaml_files

_SPLIT_KEYS = ("test_split", "validation_split", "training_split", "fewshot_split")


def survey(include: Path | None) -> dict[str, Any]:
    found, broken = {} if include else TaskIndex.build([builtin_folder()]), []
    for path in yaml_files(include) if include else ():
        try:
            list(_code_files(path))
            TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, found)
        except QuantmillError as error:
            broken.append(str(error))
        except Exception as error:  # lm-eval itself passes over such a file in silence.
            broken.append(f"{path} is not a task YAML ({one_line(error)}); correct the file")
    entries = {name: _entry(entry, own=bool(include)) for name, entry in found.items()}
    read = sorted({name for entry in entries.values() for name in entry.code_files})
    return {
        "entries": entries,
        "broken": broken,
        "read": dict(zip(read, files.digests([*map(Path, read)]), strict=True)),
    }


def _entry(entry: Any, *, own: bool) -> IndexEntry:
    if entry.kind == Kind.TAG:
        return IndexEntry(entry.kind.name, None, sorted(entry.tags))
    configs = list(_configs(entry.cfg))
    members = [name for config in configs[1:] for name in strings(config.get("group") or config.get("task"))]
    options = [config.get("dataset_kwargs") or {} for config in configs]
    shots = [(config.get("fewshot_config") or {}).get("split") for config in configs]
    scored = [config.get("test_split") or config.get("validation_split") for config in configs]
    named = [given.get("data_files") for given in options]
    return IndexEntry(
        kind=entry.kind.name,
        path=str(entry.yaml_path),
        members=members,
        datasets=[
            [str(part or "") for part in (config["dataset_path"], config.get("dataset_name"), given.get("revision"))]
            for config, given in zip(configs, options, strict=True)
            if config.get("dataset_path")
        ],
        scored_splits=list(strings(scored)),
        splits=list(strings([shots, [config.get(key) for config in configs for key in _SPLIT_KEYS]])),
        code_files=[str(path) for path in _code_files(entry.yaml_path)] if own else [],
        data_files=[name for name in strings(named) if own or HUB_FILE.fullmatch(name)],
        scored_files=list(
            strings([n.get(s) if isinstance(n, dict) else n for n, s in zip(named, scored, strict=True)])
        ),
        templates=[template for config in configs for template in _templates(config)],
        tables=_tables(entry.cfg) if own else [],
        executes=any(config.get("unsafe_code") for config in configs),
        generates=any(config.get("output_type") == "generate_until" for config in configs),
    )


def _templates(config: Mapping[str, Any]) -> list[str]:
    if config.keys() & {"process_docs", "class", "custom_dataset"}:  # Its Python may make other columns.
        return []
    keys, choices = ["doc_to_text", "doc_to_choice"], config.get("doc_to_choice")
    if "process_results" not in config and not (isinstance(choices, list) and config.get("doc_to_target") in choices):
        keys.append("doc_to_target")
    return [config[key] for key in keys if isinstance(config.get(key), str)]


def _tables(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return each split with its table, unless the task has options for pandas, which then reads them."""
    options = config.get("dataset_kwargs") or {}
    if config.get("dataset_path") != "csv" or options.keys() - {"sep", "delimiter"} != {"data_files"}:
        return []
    named = options["data_files"] if isinstance(options["data_files"], dict) else {"train": options["data_files"]}
    is_plain = all(isinstance(file, str) and files.suffix(Path(file)) in TABLES for file in named.values())
    return list(named.items()) if is_plain else []


def _configs(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a config, and those of the members that it lists."""
    yield config
    for member in config["task"] if isinstance(config.get("task"), list) else ():
        yield from _configs(member if isinstance(member, dict) else {"task": member})


def _code_files(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Check and yield a YAML and those that it includes, and yield the modules of its functions."""
    if path.resolve() in including:
        raise QuantmillError(f"{path} includes itself; remove that `include`")
    if not path.resolve().is_relative_to(builtin_folder().resolve()):
        syntax.check(path)
    yield path
    for module in re.findall(r"!function\s+[\"']?([\w.]+)\.\w+", files.read_text(path)):
        if (source := path.parent / f"{module.replace('.', '/')}.py").is_file():
            yield source
    for name in strings(load_yaml(path, resolve_func=False, recursive=False).get("include")):
        yield from _code_files(path.parent / name, (*including, path.resolve()))


if __name__ == "__main__":
    files.write_text(Path(sys.argv[1]), json.dumps(survey(Path(sys.argv[2]) if sys.argv[2:] else None)))
