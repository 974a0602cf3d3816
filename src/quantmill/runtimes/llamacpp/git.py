"""The little that engines need of git."""

import os
import re
import subprocess
from pathlib import Path

from quantmill.errors import QuantmillError
from quantmill.runtimes.llamacpp import process


def _git(*arguments: str | Path) -> "subprocess.CompletedProcess[str]":
    env = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, env=env)
    except FileNotFoundError:
        return subprocess.CompletedProcess(arguments, 127, "", "git is not installed")


def _remote(url: str) -> str:
    local = Path(url).expanduser()
    return str(local.absolute()) if local.exists() else url


def resolve(url: str, ref: str) -> str:
    """The commit that a tag or branch of a repository points to."""
    if re.fullmatch(r"[0-9a-f]{40}", ref):
        return ref
    listing = _git("ls-remote", "--", _remote(url), ref, f"{ref}^{{}}")
    if listing.returncode:
        reason = process.essence(listing.stderr.splitlines())
        raise QuantmillError(f"engine.git: cannot read {url} ({reason}); check it, or use engine.source")
    commits = {name: commit for commit, name in map(str.split, listing.stdout.splitlines())}
    for name in (f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}", ref):
        if name in commits:
            return commits[name]
    raise QuantmillError(f'engine.ref: {url} has no tag or branch "{ref}"; name one, or a commit in all 40 digits')


def checkout(url: str, commit: str, folder: Path) -> None:
    for arguments in (
        ["init", "--quiet", str(folder)],
        ["-C", str(folder), "fetch", "--quiet", "--depth=1", "--", _remote(url), commit],
        ["-C", str(folder), "checkout", "--quiet", "--force", commit],
    ):
        if (done := _git(*arguments)).returncode:
            reason = process.essence(done.stderr.splitlines())
            raise QuantmillError(f"engine.git: cannot fetch {commit} from {url} ({reason}); check git and ref")


def head(tree: Path) -> str | None:
    """The commit of a work tree, with `-dirty` if it was edited. None if `tree` is not the top of one."""
    if not (tree / ".git").exists() or (found := _git("-C", tree, "rev-parse", "HEAD")).returncode:
        return None
    edits = _git("--no-optional-locks", "-C", tree, "status", "--porcelain", "--untracked-files=no").stdout
    return found.stdout.strip() + ("-dirty" if edits else "")
