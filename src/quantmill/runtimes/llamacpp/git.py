"""This module asks git for the commits of llama.cpp, and checks them out."""

import os
import re
import subprocess
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import conda, github, toolchain
from quantmill.system import process

UPSTREAM = "https://github.com/ggml-org/llama.cpp"
LATEST = "latest"  # As a ref, this stands for the newest release.

_LISTING_SECONDS = 60


def _git(*arguments: str | Path, timeout: float | None = None) -> "subprocess.CompletedProcess[str]":
    command, env = [toolchain.git(), *arguments], os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", env=env, timeout=timeout)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer in {timeout} seconds")


def _remote(url: str) -> str:
    local = Path(url).expanduser()
    return str(local.absolute()) if local.exists() else url


def _listing(url: str, *patterns: str) -> dict[str, str]:
    """Return the commit of each matching ref of a repository, by the ref's full name."""
    peeled = [f"{pattern}^{{}}" for pattern in patterns]
    listing = _git("ls-remote", "--", _remote(url), *patterns, *peeled, timeout=_LISTING_SECONDS)
    if listing.returncode:
        raise QuantmillError(
            f"engine.git: cannot read {url} ({process.essence(listing.stderr.splitlines())}); check the address and "
            f"the network, name a local tree with `--engine DIR` or engine.source, or {conda.USE_PACKAGED}"
        )
    # An annotated tag is listed twice. The second line ends in ^{}, and has the commit.
    return {name.removesuffix("^{}"): commit for commit, name in map(str.split, listing.stdout.splitlines())}


def _releases(url: str) -> dict[str, str]:
    """Return the commit of each release by its tag, the newest last.

    A release is tagged as v1.2.3. Tags such as b9222 mark nightly builds, which need not compile, so they count only
    in a repository that has no others.
    """
    listed = _listing(url, "refs/tags/v*", "refs/tags/b*")
    commits = {name.removeprefix("refs/tags/"): commit for name, commit in listed.items()}
    tags = [tag for tag in commits if re.fullmatch(r"v\d+\.\d+\.\d+", tag)]
    tags = tags or [tag for tag in commits if re.fullmatch(r"b\d+", tag)]
    tags.sort(key=lambda tag: [int(number) for number in tag[1:].split(".")])
    return {tag: commits[tag] for tag in tags}


def resolve(url: str, ref: str) -> str:
    """Return the commit that a tag or a branch of a repository points to, or that of its newest release."""
    if re.fullmatch(r"[0-9a-f]{40}", ref):
        return ref
    commits = _listing(url, ref)
    for name in (f"refs/tags/{ref}", f"refs/heads/{ref}", ref):
        if name in commits:
            return commits[name]
    if ref == LATEST and (releases := _releases(url)):
        return list(releases.values())[-1]
    what = "release tag, such as v1.0.0" if ref == LATEST else f'tag or branch "{ref}"'
    raise QuantmillError(f"engine.ref: {url} has no {what}; name a tag, a branch, or a commit in all 40 digits")


def release_commit(tag: str) -> str:
    """Return the commit of one of upstream's releases, from which its headers and its converter come."""
    try:
        return resolve(github.repository(), tag)
    except QuantmillError as error:
        raise github.UnreachableError(f"git cannot read the tag {tag} of {github.repository()}") from error


def checkout(url: str, commit: str, folder: Path) -> None:
    """Fetch one commit into a new folder. If the commit is a release, it gets that tag there too."""
    tags = [tag for tag, tagged in _releases(url).items() if tagged == commit]
    for arguments in (
        ["init", "--quiet", str(folder)],
        ["-C", str(folder), "fetch", "--quiet", "--depth=1", "--", _remote(url), commit],
        ["-C", str(folder), "checkout", "--quiet", "--force", commit],
        *(["-C", str(folder), "update-ref", f"refs/tags/{tag}", commit] for tag in tags),
    ):
        if (done := _git(*arguments)).returncode:
            reason = process.essence(done.stderr.splitlines())
            raise QuantmillError(f"engine.git: cannot fetch {commit} from {url} ({reason}); check git and ref")


def release(tree: Path) -> str | None:
    """Return the release tag of a tree that `checkout` made, if it has one."""
    return _git("-C", tree, "describe", "--tags", "--exact-match").stdout.strip() or None


def head(tree: Path) -> str | None:
    """Return the commit of a work tree, with `-dirty` if it was edited, or None if `tree` is not the top of one."""
    if not (tree / ".git").exists() or (found := _git("-C", tree, "rev-parse", "HEAD")).returncode:
        return None
    edits = _git("--no-optional-locks", "-C", tree, "status", "--porcelain", "--untracked-files=no").stdout
    return found.stdout.strip() + ("-dirty" if edits else "")
