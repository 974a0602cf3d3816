"""This module fetches the start of a file on the Hub, by range requests, and keeps it in quantmill's cache."""

from collections.abc import Callable
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from quantmill import files
from quantmill.records.lock import ModelPin
from quantmill.schema import fingerprint
from quantmill.system import hub_errors

_FIRST_BYTES, _MOST_BYTES = 2**15, 2**28


def start_of(pin: ModelPin, name: str, is_enough: Callable[[bytes], bool]) -> Path:
    """Return a file that starts as a pinned one does. Its length is doubled until `is_enough` accepts the bytes."""
    if isinstance(whole := hf.try_to_load_from_cache(pin.source, name, revision=pin.commit), str):
        return Path(whole)
    path = files.cache_dir() / "headers" / fingerprint([pin.source, pin.commit, name])[:24] / Path(name).name
    data = path.read_bytes() if path.exists() else b""
    most_bytes, known_bytes = min(pin.files[name].bytes, _MOST_BYTES), len(data)
    while len(data) < most_bytes and not is_enough(data):
        with hub_errors.fetching(pin.source, str(pin.commit)):
            data += _fetch(pin, name, len(data), min(most_bytes, max(_FIRST_BYTES, 2 * len(data))))
    if len(data) > known_bytes or not path.exists():
        with files.staged(path) as part:
            part.write_bytes(data)
    return path


def _fetch(pin: ModelPin, name: str, start: int, stop: int) -> bytes:
    """Return a range of a file's bytes. A mirror that ignores ranges is read only as far as needed."""
    address = hf.hf_hub_url(pin.source, name, revision=pin.commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options = {"headers": headers, "follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with http_stream_backoff("GET", address, **options) as response:  # type: ignore[arg-type]
        hf_raise_for_status(response)
        first, data = start if response.status_code == 206 else 0, bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if first + len(data) >= stop:
                return bytes(data[start - first : stop - first])
    raise OSError(f"{name} ended at byte {first + len(data)}")
