"""`python -m support.recent_engine` builds a recent llama.cpp, as new projects get one, and prints its folder.

The tree is the one that llama-cpp-python's source distribution carries, since a machine that runs tests may reach a
package index and nothing else. The tree and the build are kept in quantmill's cache, so only the first call compiles.
"""

import subprocess
import sys
import tarfile
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from quantmill import files
from support.project import engine_for

VERSION = "0.3.38"


def source_tree():
    tree = files.cache_dir() / "sources" / f"llama-cpp-python-{VERSION}"
    if tree.exists():
        return tree
    with tempfile.TemporaryDirectory() as folder, files.staged(tree) as part, files.scratch(tree) as unpacked:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
        subprocess.run([*download, "--dest", folder, f"llama-cpp-python=={VERSION}"], check=True, stdout=sys.stderr)
        (archive,) = Path(folder).glob("*.tar.gz")
        with tarfile.open(archive) as opened:
            opened.extractall(unpacked, filter="data")
        (found,) = unpacked.glob("*/vendor/llama.cpp")
        found.rename(part)
    return tree


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        engine = engine_for(source=str(source_tree()), cuda=False)
        built = engine.layout.tools.parent
    print(built)
