"""This module defines the one exception that users see, and helpers for its wording."""

import difflib
from collections.abc import Iterable


class QuantmillError(Exception):
    """This is a problem that the user can act on. Its message says what was wrong, where, and what to do."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message, which names the nearest valid choice or else all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return f"did you mean {by_lower[nearest[0]]}?" if nearest else f"choose from {', '.join(by_lower.values())}"


def one_line(error: BaseException) -> str:
    """Return another library's exception as one line that is short enough to quote in a message."""
    return " ".join(str(error).split())[:400] or type(error).__name__
