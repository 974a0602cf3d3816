"""The Hugging Face Hub: resolving revisions, and filling the Hugging Face cache."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import ParamSpec, TypeVar

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from quantmill import files
from quantmill.errors import QuantmillError, one_line
from quantmill.records.lock import ModelPin, PinnedFile

_PARALLEL_DOWNLOADS = 4
_WAITS_SECONDS = (1, 2, 4, 8, 16, 32)
_LONGEST_WAIT_SECONDS = 300

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")


class NoConfigError(QuantmillError):
    pass


def retried(call: Callable[_Arguments, _Answer], *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Answer:
    """The client itself tries again after a lost connection, but after few of the Hub's passing errors."""
    for seconds in _WAITS_SECONDS:
        try:
            return call(*args, **kwargs)
        except errors.HfHubHTTPError as error:
            status, asked = error.response.status_code, error.response.headers.get("Retry-After", "")
            if status != 429 and status < 500:
                raise
            wait = min(max(seconds, int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT_SECONDS)
            print(f"The Hub answered {status}; trying again in {wait} s", file=sys.stderr)
            time.sleep(wait)
    return call(*args, **kwargs)


@contextmanager
def explained(repo: str, revision: str) -> Iterator[None]:
    """Turn the client's exceptions into advice."""
    try:
        yield
    except QuantmillError:
        raise
    except errors.GatedRepoError as error:
        raise QuantmillError(f"{repo} is gated; accept its terms on the Hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise QuantmillError(f'{repo} has no revision "{revision}"; name a branch, tag or commit of it') from error
    except Exception as error:  # the client lets those of its HTTP library through
        if constants.HF_HUB_OFFLINE:
            raise QuantmillError(
                f"{repo} at {revision} is not all in the Hugging Face cache, and offline mode is on; "
                "unset HF_HUB_OFFLINE for one run"
            ) from error
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
            name = repo if revision == "main" else f"{repo}@{revision}"
            raise QuantmillError(
                f"{name} is neither a local folder nor a Hub repository that you can read; "
                "check the spelling, and set HF_TOKEN if it is private"
            ) from error
        raise QuantmillError(
            f"cannot fetch {repo} ({one_line(error)}); check the network and the disk, then run again to resume"
        ) from error


def config_file(repo: str, revision: str) -> Path:
    with explained(repo, revision):
        # Fetching by name also notes the name's commit in the cache, which is all that an offline run has to go by.
        try:
            return Path(retried(hf.hf_hub_download, repo, "config.json", revision=revision))
        except errors.RemoteEntryNotFoundError as error:
            raise NoConfigError(f"{repo} has no config.json; name a model in the transformers format") from error
        except errors.LocalEntryNotFoundError as error:
            raise error.__cause__ or error from None


def model_listing(repo: str, revision: str) -> tuple[str, dict[str, PinnedFile]]:
    """The commit that `revision` names, and the files at the top of the repository."""
    try:
        snapshot = config_file(repo, revision).parent
    except NoConfigError:  # what it has in its place decides the advice
        with explained(repo, revision):
            commit = str(retried(hf.model_info, repo, revision=revision).sha)
            return commit, _listing(repo, commit)
    with explained(repo, revision):
        if constants.HF_HUB_OFFLINE:
            cached = (path for path in snapshot.iterdir() if path.is_file())
            return snapshot.name, {path.name: PinnedFile(bytes=path.stat().st_size, sha256=None) for path in cached}
        return snapshot.name, _listing(repo, snapshot.name)


def gguf_listing(repo: str, revision: str) -> tuple[str, dict[str, PinnedFile]]:
    """Likewise, for a repository that may have no config.json and may keep its files in folders."""
    with explained(repo, revision):
        commit = str(retried(hf.model_info, repo, revision=revision).sha)
        return commit, {n: file for n, file in _listing(repo, commit, recursive=True).items() if n.endswith(".gguf")}


def _listing(repo: str, commit: str, *, recursive: bool = False) -> dict[str, PinnedFile]:
    return {
        entry.path: PinnedFile(bytes=entry.size, sha256=entry.lfs.sha256 if entry.lfs else None)
        for entry in retried(lambda: list(hf.list_repo_tree(repo, revision=commit, recursive=recursive)))
        if isinstance(entry, hf.RepoFile)
    }


def dataset_commit(repo: str, revision: str) -> str:
    with explained(repo, revision):
        return str(retried(hf.dataset_info, repo, revision=revision).sha)


def small_file(repo: str, commit: str, name: str) -> Path:
    with explained(repo, commit):
        return Path(retried(hf.hf_hub_download, repo, name, revision=commit))


def files_named(pin: ModelPin, pattern: re.Pattern[str]) -> list[Path]:
    """From the top of a model's repository, pinned or not. Offline, those that the cache has."""
    commit = str(pin.commit)
    with explained(pin.source, commit):
        snapshot = _cached(pin) / "snapshots" / commit
        names = [path.name for path in snapshot.iterdir()] if constants.HF_HUB_OFFLINE else _listing(pin.source, commit)
    return [small_file(pin.source, commit, name) for name in sorted(names) if pattern.fullmatch(name)]


def whole(repo: str, revision: str, *, needing: str) -> Path:
    """All of a repository, if it has this file."""
    with explained(repo, revision):
        commit = str(retried(hf.model_info, repo, revision=revision).sha)
        if needing not in _listing(repo, commit):
            raise QuantmillError(f"{repo} has no {needing}; name the catalog's own repository, which the cards link to")
        return Path(retried(lambda: hf.snapshot_download(repo, revision=commit)))


def absent(pin: ModelPin, names: Sequence[str]) -> list[str]:
    cached = {name: hf.try_to_load_from_cache(pin.source, name, revision=pin.commit) for name in names}
    return [name for name, path in cached.items() if not isinstance(path, str)]


def download(pin: ModelPin, names: Sequence[str]) -> Path:
    """Bring files of a pinned model into the cache, and return the folder that has them."""
    commit, wanted = str(pin.commit), absent(pin, names)
    size_bytes = sum(pin.files[name].bytes for name in wanted)
    report = any(name in pin.weight_files for name in wanted) and not constants.HF_HUB_OFFLINE
    if report:
        print(f"Downloading {size_bytes / 1e9:.2f} GB of {pin.source}", file=sys.stderr)
    with explained(pin.source, commit):
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            done_bytes = 0
            for job in as_completed([pool.submit(_download_file, pin, name) for name in wanted]):
                done_bytes += pin.files[name := job.result()].bytes
                if report and name in pin.weight_files:
                    print(f"Downloaded {name} ({done_bytes / size_bytes:.0%} of {pin.source})", file=sys.stderr)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return _cached(pin) / "snapshots" / commit


def _cached(pin: ModelPin) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=pin.source, repo_type="model")


def _download_file(pin: ModelPin, name: str) -> str:
    file = pin.files[name]
    if file.sha256 and file.bytes <= constants.MAX_HTTP_DOWNLOAD_SIZE and not constants.HF_HUB_OFFLINE:
        retried(_resume_blob, pin, name, file.sha256)
    retried(hf.hf_hub_download, pin.source, name, revision=pin.commit)
    return name


def _resume_blob(pin: ModelPin, name: str, sha256: str) -> None:
    """Put a large file where the client will find it. The client itself starts an interrupted file from nothing."""
    blob = _cached(pin) / "blobs" / sha256
    part, size_bytes = blob.with_suffix(".quantmill.incomplete"), pin.files[name].bytes
    lock = files.cache_dir() / "downloads" / f"{sha256}.lock"
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        if blob.exists():
            return
        with part.open("r+b" if part.exists() else "wb") as file:
            if file.seek(0, 2) > size_bytes:
                file.truncate(file.seek(0))
            http_get(
                hf.hf_hub_url(pin.source, name, revision=pin.commit),
                file,
                resume_size=file.tell(),
                headers=build_hf_headers(),
                expected_size=size_bytes,
                displayed_filename=name,
            )
        if files.sha256(part) != sha256:
            part.unlink()
            raise QuantmillError(f"{name} of {pin.source} arrived with the wrong hash; run again to fetch it afresh")
        part.replace(blob)
