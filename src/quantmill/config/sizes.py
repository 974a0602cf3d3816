"""This module parses sizes such as `200MB`, `24 GB` or `22.5GiB`, and numbers of tokens such as `32k`."""

import re
from decimal import Decimal

MOST_TOKENS = 2**26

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


def parse_tokens(tokens: str | int) -> int:
    """Return a number of tokens, in which `k` stands for 1024."""
    found = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,9})\s*([km]?)", str(tokens).strip().lower())
    count = int(re.sub("[,_]", "", found[1])) * 1024 ** " km".index(found[2] or " ") if found else 0
    if not 0 < count <= MOST_TOKENS:
        raise ValueError(f'"{tokens}" is not a number of tokens; write one from 1 to 64M, such as 8192 or 32k')
    return count
