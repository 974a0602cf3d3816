"""This module asks GitHub for llama.cpp's releases, and downloads their archives.

A stable release such as v1.0.0 has no programs of its own. Its one asset names the nightly release of the same commit,
which has them.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from quantmill.config.engine import NEWEST, TAG
from quantmill.errors import QuantmillError
from quantmill.records.lock import ARCHIVE, EngineRelease

if TYPE_CHECKING:
    import requests

MIRROR_VARIABLE = "QUANTMILL_GITHUB"

_REPOSITORY = "ggml-org/llama.cpp"
_POINTER = "nightly-tag.txt"
_CONNECTING_SECONDS, _READING_SECONDS = 5, 30
_QUIET_SECONDS = 3
_CHUNK_BYTES = 2**20


class UnreachableError(QuantmillError):
    """GitHub gave no answer, or something else answered in its place."""


class _NotFoundError(UnreachableError):
    pass


def repository() -> str:
    return f"{_mirror() or 'https://github.com'}/{_REPOSITORY}"


def _mirror() -> str:
    return os.environ.get(MIRROR_VARIABLE, "").rstrip("/")


def release(name: str) -> EngineRelease:
    """Return a release by its tag, or the newest stable one, with the digests of its archives."""
    found = _described("latest") if name in NEWEST else _tagged(name)
    if not found:
        raise QuantmillError(f"engine.release: llama.cpp has no release {name}; name another, or `latest`")
    tag, assets = found
    if not re.fullmatch(TAG, tag):
        raise UnreachableError(f"its newest release has a tag of an unknown form, {tag}")
    nightly = tag
    if _POINTER in assets:
        nightly = _get(f"{repository()}/releases/download/{tag}/{_POINTER}").text.strip()
        if not re.fullmatch(r"b\d+", nightly):
            raise UnreachableError(f"the {_POINTER} of {tag} names no build")
        _, assets = _tagged(nightly) or (nightly, {})
    archives = {
        asset: digest.removeprefix("sha256:")
        for asset, digest in assets.items()
        if re.fullmatch(ARCHIVE, asset) and digest.startswith("sha256:")
    }
    return EngineRelease(tag=tag, nightly=nightly, archives=archives)


def _tagged(tag: str) -> tuple[str, dict[str, str]] | None:
    try:
        return _described(f"tags/{tag}")
    except _NotFoundError:
        return None


def _described(which: str) -> tuple[str, dict[str, str]]:
    """Return a release's tag, and the digest of each asset, which is empty where GitHub has none."""
    api = f"{_mirror()}/api/v3" if _mirror() else "https://api.github.com"
    token = None if _mirror() else os.environ.get("GITHUB_TOKEN")  # It lifts the limit of 60 requests an hour.
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    answer = _get(f"{api}/repos/{_REPOSITORY}/releases/{which}", headers=headers)
    try:
        found = answer.json()
        return found["tag_name"], {asset["name"]: asset.get("digest") or "" for asset in found["assets"]}
    except (ValueError, KeyError, TypeError) as error:
        raise UnreachableError("the answer describes no release, so it may be a proxy's") from error


def _get(url: str, **options: Any) -> "requests.Response":
    import requests  # It is slow to import.

    try:
        answer = requests.get(url, timeout=(_CONNECTING_SECONDS, _READING_SECONDS), **options)
    except requests.exceptions.SSLError as error:
        raise UnreachableError("its certificate is not trusted; a proxy's goes in REQUESTS_CA_BUNDLE") from error
    except requests.RequestException as error:
        raise UnreachableError("no connection") from error
    if answer.status_code == requests.codes.not_found:
        raise _NotFoundError("HTTP status 404")
    if not answer.ok and answer.headers.get("x-ratelimit-remaining") == "0":
        raise UnreachableError("this address has used up its requests for the hour; GITHUB_TOKEN lifts that limit")
    if answer.status_code == requests.codes.unauthorized and options.get("headers"):
        raise UnreachableError("it refuses the token in GITHUB_TOKEN")
    if not answer.ok:
        raise UnreachableError(f"HTTP status {answer.status_code}")
    return answer


def download(pinned: EngineRelease, archive: str, target: Path) -> None:
    """Download an archive, and refuse it unless it has the digest that the lock pins."""
    import requests

    digest = hashlib.sha256()
    answer = _get(f"{repository()}/releases/download/{pinned.nightly}/{archive}", stream=True)
    size_bytes = int(answer.headers.get("content-length", 0)) or None
    bar = tqdm(desc=archive, total=size_bytes, unit="B", unit_scale=True, delay=_QUIET_SECONDS)
    with answer, bar, target.open("wb") as file:
        try:
            for chunk in answer.iter_content(_CHUNK_BYTES):
                digest.update(chunk)
                bar.update(file.write(chunk))
        except requests.RequestException as error:
            raise UnreachableError("the connection broke") from error
    if digest.hexdigest() != pinned.archives[archive]:
        raise QuantmillError(
            f"engine.release: {archive} has the SHA-256 {digest.hexdigest()}, and the lock pins "
            f"{pinned.archives[archive]}, so it is not used; run again, and if that fails too, check any proxy"
        )
