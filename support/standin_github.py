"""A stand-in for GitHub on loopback, which serves llama.cpp's releases as upstream publishes them.

The stable release has only `nightly-tag.txt`. The archives hang on a nightly release, and hold one folder with the
programs and libraries of a build. The headers and the converter are in the git repository alone.
"""

import hashlib
import json
import socket
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from quantmill.runtimes.llamacpp import github, layout

STABLE, NIGHTLY = "v1.0.0", "b100"
PLATFORMS = ("ubuntu-x64", "ubuntu-arm64", "ubuntu-vulkan-x64", "ubuntu-rocm-10.0-x64", "macos-arm64", "macos-x64")
CUDA_PLATFORMS = ("ubuntu-cuda-13.5-x64", "ubuntu-cuda-12.8-x64", "ubuntu-cuda-13.5-arm64")
_REPOSITORY = "/ggml-org/llama.cpp"


def git_in(tree, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
    return subprocess.run(command, cwd=tree, check=True, capture_output=True, text=True).stdout.strip()


def pack(paths, folder, target):
    with tarfile.open(target, "w:gz", compresslevel=1) as archive:
        for path in paths:
            archive.add(path, f"{folder}/{path.name}")
    return target.read_bytes()


class GitHub:
    def __init__(self, folder, tree, archive):
        """The repository is made of `tree`, and every platform gets the same `archive`."""
        self.tree, self.downloads, self.status = tree, [], None
        git_in(tree, "init")
        git_in(tree, "add", ".")
        git_in(tree, "commit", "-m", "release")
        git_in(tree, "tag", NIGHTLY)
        git_in(tree, "tag", "-a", STABLE, "-m", STABLE)
        self.commit = git_in(tree, "rev-parse", "HEAD")
        (folder / "libcudart.so.12").write_text("a stand-in")
        runtime = pack([folder / "libcudart.so.12"], f"cudart-llama-{NIGHTLY}", folder / "runtime.tar.gz")
        assets = {f"llama-{NIGHTLY}-bin-{name}.tar.gz": archive for name in (*PLATFORMS, *CUDA_PLATFORMS)}
        assets |= {f"cudart-llama-{NIGHTLY}-bin-{name}.tar.gz": runtime for name in CUDA_PLATFORMS}
        assets |= {f"llama-{NIGHTLY}-bin-{name}": b"" for name in ("win-cpu-x64.zip", "ubuntu-sycl-fp16-x64.tar.gz")}
        self.releases = {NIGHTLY: assets, "b101": {}, STABLE: {"nightly-tag.txt": f"{NIGHTLY}\n".encode()}}
        self.latest = STABLE

    def get(self, path):
        if path.startswith(f"/api/v3/repos{_REPOSITORY}/releases/"):
            tag = self.latest if path.endswith("/latest") else path.rpartition("/")[2]
            digests = {content: hashlib.sha256(content).hexdigest() for content in {*self.releases[tag].values()}}
            assets = [{"name": name, "digest": f"sha256:{digests[own]}"} for name, own in self.releases[tag].items()]
            return json.dumps({"tag_name": tag, "assets": assets}).encode(), "application/json"
        if path.startswith(f"{_REPOSITORY}/info/refs"):
            listing = b"001e# service=git-upload-pack\n0000" + self._upload_pack(b"", "--advertise-refs")
            return listing, "application/x-git-upload-pack-advertisement"
        tag, _, name = path.removeprefix(f"{_REPOSITORY}/releases/download/").partition("/")
        self.downloads += [name] * name.endswith(".tar.gz")
        return self.releases[tag][name], "application/octet-stream"

    def _upload_pack(self, request, *flags):
        command = ["git", "upload-pack", "--stateless-rpc", *flags, self.tree]
        return subprocess.run(command, input=request, capture_output=True).stdout


def release_of(build, folder):
    """Return a GitHub whose release is packed from a build's layout, without compiling anything."""
    (tree := folder / "tree").mkdir()
    layout.copy_from_source(build.converter.parent, tree)
    return GitHub(folder, tree, pack(build.tools.iterdir(), f"llama-{NIGHTLY}", folder / "archive.tar.gz"))


@contextmanager
def serve(hub):
    """Yield the variables that send quantmill to this GitHub."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                self.send_error(hub.status) if hub.status else self._send(*hub.get(self.path))
            except KeyError:
                self.send_error(404)

        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            self._send(hub._upload_pack(request), "application/x-git-upload-pack-result")

        def _send(self, body, kind):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield {github.MIRROR_VARIABLE: f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()


@contextmanager
def unreachable():
    """Yield the variables that send quantmill to a port of our own, which refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {github.MIRROR_VARIABLE: f"http://127.0.0.1:{closed.getsockname()[1]}"}
