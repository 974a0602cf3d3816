"""KL divergence as llama-perplexity measures it, on four kinds of text that no built-in corpus draws on."""

import contextlib
import io
import itertools
import json
import re
from pathlib import Path

from quantmill import files
from quantmill.runtimes.llamacpp.core import Engine

LENGTH = 512

_LANGUAGES = ("arb", "cmn", "deu", "fra", "hin", "jpn", "kor", "rus", "spa")


def domains(data: Path) -> dict[str, str]:
    """`data` holds WikiText-2, GSM8K, MBPP and the Universal Declaration of Human Rights."""

    def rows(name: str) -> list[dict[str, str]]:
        return [json.loads(line) for line in (data / "tasks" / name).read_text().splitlines()[:200]]

    # Each language starts at another place, so that no paragraph translates the one before it.
    paragraphs = [
        [line[:240] for line in (data / f"text/udhr/{language}.txt").read_text().splitlines() if len(line) > 40][
            4 * i :
        ]
        for i, language in enumerate(_LANGUAGES)
    ]
    return {
        "prose": (data / "text/wikitext2-test.txt").read_text()[:100_000],
        "maths": "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows("gsm8k-test.jsonl")),
        "languages": "\n".join(itertools.chain.from_iterable(zip(*paragraphs, strict=False))),
        "code": "\n\n".join(row["code"].replace("\r", "") for row in rows("mbpp.jsonl")),
    }


class Scorer:
    """Figures are kept in `folder` under the hash of the file, so only a changed file is scored again."""

    def __init__(self, engine: Engine, reference: Path, data: Path, folder: Path, chunks: int) -> None:
        self._engine, self._folder, self._chunks = engine, folder / f"{chunks}-chunks", chunks
        self._domains = domains(data)
        for name, text in self._domains.items():
            files.write_text(self._folder / f"{name}.txt", text)
            if not (logits := self._folder / f"{name}.logits").exists():
                with files.staged(logits) as part:
                    self._run(reference, name, part)

    def klds(self, model: Path) -> dict[str, float]:
        stored = self._folder / f"{files.sha256(model)}.json"
        if not stored.exists():
            reports = {
                name: self._run(model, name, self._folder / f"{name}.logits", "--kl-divergence")
                for name in self._domains
            }
            figures = {name: float(re.findall(r"Mean +KLD: *([\d.]+)", report)[0]) for name, report in reports.items()}
            files.write_text(stored, json.dumps(figures))
        return dict(json.loads(stored.read_text()))

    def _run(self, model: Path, domain: str, logits: Path, *flags: str) -> str:
        sizes = ["-c", LENGTH, "-b", LENGTH, "--chunks", self._chunks, "-t", self._engine.threads]
        paths = ["-m", model, "-f", self._folder / f"{domain}.txt", "--kl-divergence-base", logits]
        with contextlib.redirect_stdout(io.StringIO()):
            return self._engine.run("llama-perplexity", *sizes, *paths, *flags, with_errors=True)
