"""The kinds of value that keys in several parts of a config take."""

import os
import re
import unicodedata
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, Field

from quantmill.config import gguf_types
from quantmill.config.sizes import MOST_TOKENS, parse_tokens
from quantmill.errors import suggestion


def check_name(name: str) -> str:
    """Names become file names, so they must not be able to leave the results folder."""
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w[\w .+-]*(?<! )", name) or len(name.encode()) > 100:
        raise ValueError(
            f'"{name}" cannot be a name; use up to 100 letters, digits, spaces and . _ + -, '
            "starting with a letter or digit"
        )
    return name


def hub_id(source: str) -> str:
    """The address of a Hub's page or file as `id`, `id@revision` or `id/file.gguf@revision`. Other text stays."""
    mirror = re.escape(os.environ.get("HF_ENDPOINT", "hf:/").rstrip("/"))
    hosts = rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)|hf:/|{mirror}"
    place = r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+))?(?P<file>/[^?#]*)?"
    found = re.fullmatch(rf"(?:{hosts})/(?:datasets/)?(?P<repo>[\w.-]+(?:/[\w.@-]+)?){place}([?#].*)?", source.strip())
    if not found:
        return source
    file, revision = unquote(found["file"] or "").rstrip("/"), unquote(found["revision"] or "main")
    if found["revision"] and file and "." not in file:
        raise ValueError(f"{source} is a folder of a repository; name the repository, or download that folder")
    return found["repo"].removesuffix(".git") + file * file.endswith(".gguf") + f"@{revision}" * (revision != "main")


def _as_depth(value: Any) -> Any:
    return parse_tokens(value) if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _check_cache_type(kind: str) -> str:
    if kind.lower() not in gguf_types.CACHE_BITS:
        raise ValueError(f'"{kind}" is not a cache type; {suggestion(kind, gguf_types.CACHE_BITS)}')
    return kind.lower()


def listed(item: Any) -> BeforeValidator:
    return BeforeValidator(as_list, json_schema_input_type=item | list[item])


def switched(settings: Any) -> BeforeValidator:
    """`true` for the default settings, and `false` for none."""
    return BeforeValidator(
        lambda value: {} if value is True else None if value is False else value, json_schema_input_type=settings | bool
    )


Name = Annotated[str, AfterValidator(check_name)]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(hub_id)]
Count = Annotated[int, Field(ge=1)]
Depth = Annotated[int, Field(ge=0)]
Texts = Annotated[list[Text], BeforeValidator(as_list, json_schema_input_type=str | list[str])]
Tokens = Annotated[int, BeforeValidator(parse_tokens, json_schema_input_type=str | int)]
TokenDepth = Annotated[int, Field(ge=0, le=MOST_TOKENS), BeforeValidator(_as_depth, json_schema_input_type=str | int)]
CacheType = Annotated[str, AfterValidator(_check_cache_type)]
