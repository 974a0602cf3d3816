"""Writes config/schema.json, and the keys in configuration.md from it. Run it with `make schema`."""

import json
import re
from pathlib import Path
from typing import Any

from quantmill.config import config_file

ROOT = Path(__file__).parents[1]
_SECTIONS = {
    "Model": ("A model", "Each of `models` is a `source` string or a mapping. See [Inputs](inputs.md#models)."),
    "Corpus": ("A corpus", "See [Corpora](corpora.md)."),
    "CorpusSource": ("A source", "It has exactly one of `path`, `dataset` and `builtin`."),
    "VariantEntry": (
        "A variant",
        "Lists expand to every combination. A `tuned` or `adaptive` variant has exactly one kind of target. "
        "See [Methods](methods.md).",
    ),
    "FitTarget": ("fit", "See [Devices](fit.md#devices)."),
    "Evaluate": ("evaluate", "See [Evaluation](evaluation.md)."),
    "SpeedSettings": ("speed", "See [Speed](evaluation.md#speed). What is not swept is left to the engine."),
    "Task": ("A task", "Each of `tasks` is a `name` string or a mapping. See [Tasks](evaluation.md#tasks)."),
    "LongContext": ("long_context", "See [Long contexts](evaluation.md#long-contexts)."),
    "Assistant": ("assistant", "See [As an assistant](evaluation.md#as-an-assistant)."),
    "Draft": ("A draft", "Each of `speculative` is one. See [Speculative decoding](speculative.md)."),
    "Gates": ("gates", "See [Gates](evaluation.md#gates)."),
    "EngineSettings": ("engine", "See [Engines](engines.md)."),
    "Vllm": ("vllm", "See [vLLM](vllm.md)."),
    "CatalogSettings": ("catalog", "See [The catalog](catalog.md)."),
    "DeviceSettings": ("A device", "See [Devices](fit.md#devices)."),
    "Publish": ("publish", "See [Publishing](publishing.md)."),
}


def _table(model: dict[str, Any]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, entry in model["properties"].items():
        meaning, _, stated = entry["description"].partition(" Default: ")
        value = entry.get("default")
        written = "" if value in (None, [], {}) else "`" + json.dumps(value).replace('"', "") + "`"
        default = "required" if key in model.get("required", ()) else stated.removesuffix(".") or written
        lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines)


def generated() -> dict[Path, str]:
    schema, page = json.loads(text := config_file.json_schema()), ROOT / "docs/configuration.md"
    parts = ["## Keys", "`make schema` writes this section from `config/schema.json`.", _table(schema)]
    for name in sorted(schema["$defs"], key=list(_SECTIONS).index):
        parts += ["### {}\n\n{}".format(*_SECTIONS[name]), _table(schema["$defs"][name])]
    manual = re.sub(r"(?ms)^## Keys\n.*?(?=^## )", lambda _: "\n\n".join(parts) + "\n\n", page.read_text("utf-8"))
    return {ROOT / "config/schema.json": text, page: manual}


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, encoding="utf-8")
