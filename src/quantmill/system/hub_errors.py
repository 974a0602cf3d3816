"""The exceptions of the Hub's client are turned into advice here, which shows no token and no signed address."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import huggingface_hub as hf
from huggingface_hub import constants, errors

from quantmill.errors import QuantmillError, one_line

_RATE_LIMITED = "the Hub limits how often it may be asked, and that limit is reached"


def fetching(repo: str, revision: str) -> AbstractContextManager[None]:
    return _explained(partial(_fetching_advice, repo, revision))


def publishing(repo: str) -> AbstractContextManager[None]:
    return _explained(partial(_publishing_advice, repo))


def gated(repo: str) -> str:
    return f"{repo} is gated; accept its terms on the Hub and set HF_TOKEN"


@contextmanager
def _explained(advise: Callable[[Exception, int | None], str]) -> Iterator[None]:
    try:
        yield
    except QuantmillError:
        raise
    except Exception as error:  # The client lets the errors of its HTTP library through.
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise QuantmillError(advise(error, status)) from error


def _fetching_advice(repo: str, revision: str, error: Exception, status: int | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return gated(repo)
    if isinstance(error, errors.RevisionNotFoundError):
        return f'{repo} has no revision "{revision}"; name a branch, tag or commit of it'
    if constants.HF_HUB_OFFLINE:
        return (
            f"{repo} at {revision} is not all in the Hugging Face cache, and offline mode is on; "
            "unset HF_HUB_OFFLINE for one run"
        )
    if status == 429:
        return f"cannot fetch {repo}, as {_RATE_LIMITED}; set HF_TOKEN for a higher one, or run again in five minutes"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        name = repo if revision == "main" else f"{repo}@{revision}"
        return (
            f"{name} is neither a local folder nor a Hub repository that you can read; "
            "check the spelling, and set HF_TOKEN if it is private"
        )
    reason = _without_secrets(one_line(error))
    return f"cannot fetch {repo} ({reason}); check the network and the disk, then run again to resume"


def _publishing_advice(repo: str, error: Exception, status: int | None) -> str:
    if status not in (401, 403):
        wait = f"{_RATE_LIMITED}, so wait for up to an hour and " if status == 429 else ""
        reason = _without_secrets(one_line(error))
        return f"cannot publish {repo} ({reason}); {wait}run the same command to go on from there"
    # The Hub answers 403 for a full storage quota as it does for a token, and only its own words tell them apart.
    reason = _without_secrets(getattr(error, "server_message", None) or "")
    if re.search("storage|quota", reason, re.IGNORECASE):
        fix = "free or buy storage there, then run the same command to go on"
        return f"the Hub has no room for {repo} ({reason}); {fix}"
    said = f" ({reason})" if reason else ""
    return f"the Hub refuses this token for {repo}{said}; use one that may write there"


def _without_secrets(reason: str) -> str:
    """Take the token out of a message, and the signature out of an address."""
    reason, token = " ".join(word.partition("?")[0] for word in reason.split()), hf.get_token()
    return reason.replace(token, "***") if token else reason
