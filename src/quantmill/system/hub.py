"""This module resolves revisions on the Hugging Face Hub, and keeps pinned files sound in the Hugging Face cache."""

import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Literal, ParamSpec, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, is_xet_available, repo_folder_name  # type: ignore[attr-defined]
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from quantmill import files
from quantmill.errors import QuantmillError
from quantmill.records.lock import ModelPin, PinnedFile
from quantmill.schema import fingerprint
from quantmill.system import hub_errors, locks

NAMED_TEMPLATES = "additional_chat_templates"  # This is the only subfolder that belongs to a model.

_PARALLEL_DOWNLOADS = 4
_WAITS_SECONDS = (1, 2, 4, 8, 16, 32)
_LONGEST_WAIT_SECONDS = 301  # The Hub counts requests in windows of five minutes.
_SHA256 = re.compile(r"[0-9a-f]{64}")

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")


class NoConfigError(QuantmillError):
    pass


def retried(call: Callable[_Arguments, _Answer], *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Answer:
    """Repeat a call after the Hub's passing errors. Its client does that only for downloads and listings."""
    for seconds in _WAITS_SECONDS:
        try:
            return call(*args, **kwargs)
        except errors.HfHubHTTPError as error:
            status, asked = error.response.status_code, error.response.headers.get("Retry-After", "")
            if status != 429 and status < 500:
                raise
            limit = parse_ratelimit_headers(error.response.headers)
            reset = limit.reset_in_seconds + 1 if limit and not limit.remaining else 0
            wait = min(max(seconds, reset, int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT_SECONDS)
            print(f"The Hub answered {status}; trying again in {wait} s", file=sys.stderr)
            time.sleep(wait)
    return call(*args, **kwargs)


def gating(repo: str) -> Literal["auto", "manual", False]:
    """Return how a repository approves those who accept its terms, or False if it is open to all."""
    return retried(hf.model_info, repo).gated or False


def config_file(repo: str, revision: str) -> Path:
    with hub_errors.fetching(repo, revision):
        # Fetching by name also notes the name's commit in the cache, which is all that an offline run has to go by.
        try:
            return Path(retried(hf.hf_hub_download, repo, "config.json", revision=revision))
        except errors.RemoteEntryNotFoundError as error:
            raise NoConfigError(f"{repo} has no config.json; name a model in the transformers format") from error
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
        raise cause  # Inside the handler, each of the two errors would become the cause of the other.


def model_listing(repo: str, revision: str) -> tuple[str, dict[str, PinnedFile]]:
    """Return the commit that `revision` names, with the repository's top-level files and its named chat templates."""
    try:
        snapshot = config_file(repo, revision).parent
    except NoConfigError:  # The advice depends on which files the repository has instead.
        with hub_errors.fetching(repo, revision):
            commit = model_commit(repo, revision)
            return commit, _listing(repo, commit)
    with hub_errors.fetching(repo, revision):
        if constants.HF_HUB_OFFLINE:
            sizes = {str(path.relative_to(snapshot)): path.stat().st_size for path in files.walk(snapshot)}
            found = {name: PinnedFile(bytes=size, sha256=None) for name, size in sizes.items()}
        else:
            found = _listing(repo, snapshot.name, recursive=True)
    own = {name: file for name, file in found.items() if name.rpartition("/")[0] in ("", NAMED_TEMPLATES)}
    return snapshot.name, _unmasked(repo, own)


def gguf_listing(repo: str, revision: str) -> tuple[str, dict[str, PinnedFile]]:
    """Return the commit that `revision` names, with the GGUF files in all of the repository's folders."""
    with hub_errors.fetching(repo, revision):
        commit = model_commit(repo, revision)
        found = _listing(repo, commit, recursive=True)
    return commit, _unmasked(repo, {name: file for name, file in found.items() if name.endswith(".gguf")})


def _unmasked(repo: str, listing: dict[str, PinnedFile]) -> dict[str, PinnedFile]:
    """Refuse a listing with asterisks for hashes, which is what a gated repository shows to those without access."""
    if any(file.sha256 and not _SHA256.fullmatch(file.sha256) for file in listing.values()):
        raise QuantmillError(hub_errors.gated(repo))
    return listing


def tree(repo: str, commit: str | None, *, recursive: bool = True) -> dict[str, hf.RepoFile]:
    """Return the files of a repository by name."""
    entries = retried(lambda: list(hf.list_repo_tree(repo, revision=commit, recursive=recursive)))
    return {entry.path: entry for entry in entries if isinstance(entry, hf.RepoFile)}


def _listing(repo: str, commit: str, *, recursive: bool = False) -> dict[str, PinnedFile]:
    return {
        name: PinnedFile(bytes=entry.size, sha256=entry.lfs.sha256 if entry.lfs else None)
        for name, entry in tree(repo, commit, recursive=recursive).items()
    }


def model_commit(repo: str, revision: str | None = None) -> str:
    return str(retried(hf.model_info, repo, revision=revision).sha)


def dataset_commit(repo: str, revision: str) -> str:
    with hub_errors.fetching(repo, revision):
        return str(retried(hf.dataset_info, repo, revision=revision).sha)


def small_file(repo: str, commit: str, name: str) -> Path:
    with hub_errors.fetching(repo, commit):
        return Path(retried(hf.hf_hub_download, repo, name, revision=commit))


def tensor_types(repo: str, commit: str, name: str) -> dict[str, str]:
    """Return the type of each tensor in a safetensors file, of which only the header is fetched."""
    if isinstance(cached := hf.try_to_load_from_cache(repo, name, revision=commit), str):
        header = hf.parse_local_safetensors_file_metadata(cached)
    else:
        with hub_errors.fetching(repo, commit):
            header = retried(hf.parse_safetensors_file_metadata, repo, name, revision=commit)
    return {key: tensor.dtype for key, tensor in header.tensors.items()}


def files_named(pin: ModelPin, pattern: re.Pattern[str]) -> list[Path]:
    """Fetch the matching top-level files of a model's repository, pinned or not. Offline, return the cached ones."""
    commit = str(pin.commit)
    with hub_errors.fetching(pin.source, commit):
        snapshot = _cached(pin) / "snapshots" / commit
        names = [path.name for path in snapshot.iterdir()] if constants.HF_HUB_OFFLINE else _listing(pin.source, commit)
    return [small_file(pin.source, commit, name) for name in sorted(names) if pattern.fullmatch(name)]


def whole(repo: str, revision: str, *, needing: str) -> Path:
    """Fetch all of a repository, provided that it has the file `needing`."""
    with hub_errors.fetching(repo, revision):
        commit = model_commit(repo, revision)
        if needing not in _listing(repo, commit):
            raise QuantmillError(f"{repo} has no {needing}; name the catalog's own repository, which the cards link to")
        return Path(retried(lambda: hf.snapshot_download(repo, revision=commit)))


def absent(pin: ModelPin, names: Sequence[str]) -> list[str]:
    """List those of a pin's files that the cache lacks. This reads none of them."""
    return [name for name in names if not _place(pin, name).is_file()]


def cached_bytes(pin: ModelPin, names: Sequence[str]) -> int:
    return sum(pin.files[name].bytes for name in names if _place(pin, name).is_file())


def evict(pin: ModelPin, names: Sequence[str]) -> None:
    """Delete files of a pinned model from the cache, but not the bytes that another revision or repository shares."""
    places = frozenset(_place(pin, name) for name in names)
    links = (path for path in (_cached(pin) / "snapshots").rglob("*") if path.is_symlink())
    blobs = {link: _cached(pin) / "blobs" / link.readlink().name for link in links}
    shared = {blob for link, blob in blobs.items() if link not in places}
    hf.DeleteCacheStrategy(
        expected_freed_size=0,
        files=places,
        blobs=frozenset(blobs.values()) - shared,
        refs=frozenset(),
        repos=frozenset(),
        snapshots=frozenset(),
        cache_dir=_cached(pin).parent,
    ).execute()


def unsound(pin: ModelPin, names: Sequence[str], *, again: bool = False) -> list[str]:
    """List those of a pin's files that the cache lacks, and the large ones that it has with another size or hash.

    A file is hashed only if its size or times have changed since the last time, or if `again` is set.
    """
    wrong, places = set(absent(pin, names)), {name: _place(pin, name) for name in names}
    large = [name for name in names if name not in wrong and (pin.files[name].sha256 or name in pin.weight_files)]
    wrong |= {name for name in large if places[name].stat().st_size != pin.files[name].bytes}
    hashes = {name: sha256 for name in large if name not in wrong and (sha256 := _expected_hash(pin, name))}
    found = files.digests([places[name] for name in hashes], again=again)
    wrong |= {name for name, digest in zip(hashes, found, strict=True) if digest != hashes[name]}
    return [name for name in names if name in wrong]


def _expected_hash(pin: ModelPin, name: str) -> str | None:
    """Return a file's SHA-256. If it was pinned offline or without access, the name of its blob in the cache says."""
    place = _place(pin, name)
    known = (pin.files[name].sha256, place.is_symlink() and place.readlink().name)
    return next((word for word in known if word and _SHA256.fullmatch(word)), None)


def download(pin: ModelPin, names: Sequence[str]) -> Path:
    """Bring files of a pinned model into the cache, in place of damaged ones too, and return their folder."""
    commit, wanted = str(pin.commit), unsound(pin, names)
    for place in filter(Path.is_file, (_place(pin, name) for name in wanted)):
        damage = f"{place} is not the file that was pinned, as it was cut or overwritten"
        if constants.HF_HUB_OFFLINE:
            raise QuantmillError(f"{damage}, and offline mode is on; unset HF_HUB_OFFLINE for one run")
        print(f"warning: {damage}, so it is fetched again", file=sys.stderr)
    size_bytes = sum(pin.files[name].bytes for name in wanted)
    report = any(name in pin.weight_files for name in wanted) and not constants.HF_HUB_OFFLINE
    if report:
        print(f"Downloading {size_bytes / 1e9:.2f} GB of {pin.source}", file=sys.stderr)
    with hub_errors.fetching(pin.source, commit):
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


def _place(pin: ModelPin, name: str) -> Path:
    return _cached(pin) / "snapshots" / str(pin.commit) / name


def _download_file(pin: ModelPin, name: str) -> str:
    """Fetch one file, through Xet where the Hub offers that.

    Xet transfers chunks in parallel, but starts an interrupted file from nothing. So once an attempt has left its
    partial file behind, the next ones use a single HTTP stream, which can be resumed.
    """
    file, sha256 = pin.files[name], _expected_hash(pin, name)
    identity = sha256 or fingerprint([pin.source, pin.commit, name])
    part = _cached(pin) / "blobs" / f"{identity}.quantmill.incomplete"
    with locks.acquire(Path(constants.HF_HUB_CACHE) / ".locks" / "quantmill" / f"{identity}.lock"):
        if not unsound(pin, [name]):  # Another run has fetched it meanwhile.
            return name
        _place(pin, name).unlink(missing_ok=True)
        if sha256 and file.bytes <= constants.MAX_HTTP_DOWNLOAD_SIZE and not constants.HF_HUB_OFFLINE:
            part.parent.mkdir(parents=True, exist_ok=True)
            if part.exists() or not _offers_xet(pin, name):
                retried(_resume_blob, pin, name, part, sha256)
            else:
                part.touch()
        for afresh in (False, True):  # The client first links to any blob that it has, even a damaged one.
            retried(hf.hf_hub_download, pin.source, name, revision=pin.commit, force_download=afresh)
            if not unsound(pin, [name]):
                part.unlink(missing_ok=True)
                return name
    raise _wrong_hash(pin, name)


def _offers_xet(pin: ModelPin, name: str) -> bool:
    address = hf.hf_hub_url(pin.source, name, revision=pin.commit)
    return is_xet_available() and retried(hf.get_hf_file_metadata, address).xet_file_data is not None


def _resume_blob(pin: ModelPin, name: str, part: Path, sha256: str) -> None:
    """Complete a partial file over HTTP, and put it where the client will find it."""
    blob, size_bytes = part.with_name(sha256), pin.files[name].bytes
    if blob.is_file() and blob.stat().st_size == size_bytes and files.digests([blob]) == [sha256]:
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
        raise _wrong_hash(pin, name)
    files.remember(part.replace(blob), sha256)


def _wrong_hash(pin: ModelPin, name: str) -> QuantmillError:
    return QuantmillError(
        f"{name} of {pin.source} arrived with another size or hash than was pinned; run again to fetch it afresh, "
        "and if that fails too, pin it anew with `quantmill lock --update`"
    )
