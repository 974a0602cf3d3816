"""This module gathers kinds of text that no built-in corpus draws on."""

import gettext
import itertools
import json
from pathlib import Path

_LICENCES = ("GPL-3", "Apache-2.0", "MPL-2.0", "GFDL-1.3", "Artistic", "CC0-1.0", "LGPL-2.1", "MPL-1.1")
_HEADERS = ("elf.h", "pthread.h", "netinet/tcp.h", "regex.h", "stdio.h", "signal.h", "netdb.h", "wchar.h")
_LANGUAGES = ("de", "fr", "ru", "ja", "es", "zh_CN", "pl", "ko")
_DECLARATIONS = ("arb", "cmn", "deu", "fra", "hin", "jpn", "kor", "rus", "spa")
_PASSAGE = slice(2000, 4500)  # A header opens with its licence.


def domains(prose: Path) -> dict[str, list[str]]:
    """Return eight passages of each kind. `prose` is WikiText-2's test set, and the rest comes with Debian."""

    def messages(language: str) -> list[str]:
        with Path(f"/usr/share/locale/{language}/LC_MESSAGES/coreutils.mo").open("rb") as file:
            return [text for key, text in gettext.GNUTranslations(file)._catalog.items() if key and len(text) > 40]

    wikitext = prose.read_text()
    whole = {
        "licences": [Path("/usr/share/common-licenses", name).read_text() for name in _LICENCES],
        "headers": [Path("/usr/include", name).read_text() for name in _HEADERS],
        # Each language starts at another place, so that no message translates another.
        "messages": ["\n".join(messages(language)[200 + 40 * index :]) for index, language in enumerate(_LANGUAGES)],
        "wikitext": [wikitext[start:] for start in range(0, 400_000, 50_000)],
    }
    return {name: [text[_PASSAGE] for text in own] for name, own in whole.items()}


def public(data: Path) -> dict[str, str]:
    """Return long texts from WikiText-2, GSM8K, MBPP and the Universal Declaration of Human Rights, in `data`."""

    def rows(name: str) -> list[dict[str, str]]:
        return [json.loads(line) for line in (data / "tasks" / name).read_text().splitlines()[:200]]

    # Each language starts at another place, so that no paragraph translates the one before it.
    paragraphs = [
        [line[:240] for line in (data / f"text/udhr/{language}.txt").read_text().splitlines() if len(line) > 40][
            4 * i :
        ]
        for i, language in enumerate(_DECLARATIONS)
    ]
    return {
        "prose": (data / "text/wikitext2-test.txt").read_text()[:100_000],
        "maths": "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows("gsm8k-test.jsonl")),
        "languages": "\n".join(itertools.chain.from_iterable(zip(*paragraphs, strict=False))),
        "code": "\n\n".join(row["code"].replace("\r", "") for row in rows("mbpp.jsonl")),
    }
