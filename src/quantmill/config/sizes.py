"""This module parses sizes such as `200MB`, `24 GB` or `22.5GiB`, and numbers of tokens such as `32k`."""

import re
from decimal import Decimal

MOST_TOKENS = 2**26
_MOST_GIB = 100_000

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def parse_bytes(size: str | int) -> int:
    """Return a size in bytes. A MB is a million bytes, and a MiB is 2^20."""
    found = _SIZE.fullmatch(str(size).strip())
    if found:
        number, prefix, binary = found.groups()
        size_bytes = int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))
    if not found or size_bytes < 1000:
        raise ValueError(f'"{size}" is not a size; write it with a unit, such as 200MB, 24 GB or 22.5GiB')
    return size_bytes


def parse_gib(size: str | float) -> float:
    """Return a size of memory in GiB. Memory is sold in those, so `64GB` is 64 of them."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d{1,18})?)\s*(?:([gt])(?:i?b)?)?", str(size).strip().lower())
    gib = float(found[1]) * (1024 if found[2] == "t" else 1) if found else 0
    if not 1 <= gib <= _MOST_GIB:
        raise ValueError(f'"{size}" is not a size of memory; write one from 1 to {_MOST_GIB} GB, such as 64GB or 1.5TB')
    return gib


def parse_tokens(tokens: str | int) -> int:
    """Return a number of tokens, in which `k` stands for 1024."""
    number = r"\d{1,3}(?:[,_]\d{3})+|\d{1,9}|\d{1,2}\.\d{1,3}(?=\s*m)"
    found = re.fullmatch(rf"({number})\s*([km]?)", str(tokens).strip().lower())
    count = int(Decimal(re.sub("[,_]", "", found[1])) * 1024 ** " km".index(found[2] or " ")) if found else 0
    if not 0 < count <= MOST_TOKENS:
        raise ValueError(f'"{tokens}" is not a number of tokens; write one from 1 to 64M, such as 8192 or 32k')
    return count


def tokens_word(count: int) -> str:
    """Return a number of tokens as `parse_tokens` reads it, such as `32k` or `2M`."""
    if count % 2**20 == 0:
        return f"{count // 2**20}M"
    return f"{count // 1024}k" if count % 1024 == 0 else str(count)
