"""This stand-in for the Hugging Face Hub serves, on loopback, the endpoints that read and write a repository."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

LARGE = (".safetensors", ".bin", ".gguf")


class Hub:
    def __init__(self):
        self.commits, self.heads, self.requests = {}, {}, []
        self.token = None  # If this is set, every repository is private.
        self.stop_at_byte = None  # If this is set, weights are cut off there and the rest is refused.
        self.troubles = {}  # The next GETs of a path with this ending meet these in turn, each a status or "cut".
        self.trouble_headers = {}  # These are sent with such a status.
        self.gated = False  # If this is set, the reader has no access: files are refused, and their hashes masked.
        self.gates = {}  # This is the approval of each gated repository, "auto" or "manual".
        self.settings_status = 200
        self.xet = False  # If this is set, large files are announced as available through Xet.
        self.writer = None  # This token may write.
        self.blobs, self.uploads, self.private = {}, [], {}
        self.history = []  # Each request to upload or commit adds its kind, its repository and the gating then.
        self.uploads_left = None  # If this is set, later uploads are refused.
        self.refusal = None  # If this is set, uploads are forbidden with these words.
        self.on_write = lambda: None  # This is called after each change, before the client hears of it.
        self.garbles = False  # If this is set, an upload is stored with another last byte.

    def push(self, repo, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[repo, commit], self.heads[repo] = files, commit
        return commit

    def push_folder(self, repo, folder):
        inside = (path for path in folder.rglob("*") if path.is_file())
        return self.push(repo, {str(path.relative_to(folder)): path.read_bytes() for path in inside})

    def push_model(self, repo, folder, **others):
        """Push a tiny model, with a card that names a licence."""
        own = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".gguf"}
        return self.push(repo, own | {"README.md": b"---\nlicense: mit\n---\n"} | others)

    def files(self, repo):
        return self.commits[repo, self.heads[repo]]

    def fetched(self, suffix):
        """List the name and the first byte of each download."""
        gets = [(path, start) for method, path, start in self.requests if method == "GET" and "/resolve/" in path]
        return [(path.rpartition("/")[2], start) for path, start in gets if path.endswith(suffix)]

    def environment(self, folder):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(folder / "hf"), "HF_HUB_CACHE": str(folder / "hf/hub")} | {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "",
        }

    def receive(self, monkeypatch, folder):
        """Point this process's Hub client here, with caches of its own in `folder`."""
        for name, value in (self.environment(folder) | {"QUANTMILL_CACHE": str(folder / "cache")}).items():
            monkeypatch.setenv(name, value)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_DISABLE_XET": True}
        settings |= {"HF_HUB_CACHE": str(folder / "hf/hub"), "HF_TOKEN_PATH": str(folder / "hf/token")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)


def _git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _entry(name, data, masked=False):
    entry = {"type": "file", "path": name, "size": len(data), "oid": _git_id(data)}
    if name.endswith(LARGE):
        digest = "*" * 64 if masked else hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        posted = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        hub.requests.append((self.command, path, int(first)))
        route = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        repo, action, revision, name = route.groups() if route else [None] * 4
        key = hub.token or (hub.private.get(repo) and hub.writer)
        if repo not in hub.heads or (key and self.headers.get("Authorization") != f"Bearer {key}"):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if hub.gated and action == "resolve":
            return self.reply(403, X_Error_Code="GatedRepo")
        waiting = (left for end, left in hub.troubles.items() if left and self.command == "GET" and path.endswith(end))
        if (trouble := next(waiting, [None]).pop(0)) not in (None, "cut"):
            return self.reply(trouble, **hub.trouble_headers)
        commit = hub.heads[repo] if revision in (None, "main") else revision
        if (repo, commit) not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[repo, commit]
        if action in (None, "revision"):
            info = {"id": repo, "sha": commit, "gated": hub.gates.get(repo, False), "private": bool(key)}
            return self.reply(200, info | {"siblings": [{"rfilename": file} for file in files]})
        if action == "paths-info":
            return self.reply(200, [_entry(file, data) for file, data in files.items() if file in posted])
        if action == "tree" and not name:
            deep = "recursive=true" in self.path.lower()
            return self.reply(200, [_entry(*file, hub.gated) for file in files.items() if deep or "/" not in file[0]])
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

        entry, start = _entry(name, files[name]), int(first)
        body = files[name][start : int(last) + 1 if last else None]
        headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X_Repo_Commit": commit}
        if hub.xet and "lfs" in entry:
            headers |= {"X_Xet_Hash": entry["lfs"]["oid"][::-1], "X_Xet_Refresh_Route": f"{hub.url}/xet"}
        if "Range" in self.headers:
            headers["Content_Range"] = f"bytes {start}-{start + len(body) - 1}/{entry['size']}"
        if trouble:
            return self.reply(206 if start else 200, body[: len(body) // 2], len(body), **headers)
        if hub.stop_at_byte and "lfs" in entry and self.command == "GET":
            return self.reply(400) if start else self.reply(200, body[: hub.stop_at_byte], len(body), **headers)
        return self.reply(206 if "Range" in self.headers else 200, body, **headers)

    do_HEAD = do_GET

    def do_PUT(self):
        hub, data = self.server.hub, self.rfile.read(int(self.headers["Content-Length"]))
        if settings := re.fullmatch(r"/api/models/(.+)/settings", self.path):
            status = hub.settings_status if self.headers.get("Authorization") == f"Bearer {hub.writer}" else 403
            asked = json.loads(data) if status == 200 else {}
            if "gated" in asked:
                hub.gates[settings[1]] = asked["gated"]
            if "visibility" in asked:
                hub.private[settings[1]] = asked["visibility"] == "private"
            return self.reply(status, {})
        if hub.uploads_left is not None and len(hub.uploads) >= hub.uploads_left:
            return self.reply(400)
        hub.uploads.append(digest := hashlib.sha256(data).hexdigest())
        hub.blobs[digest] = data[:-1] + bytes([data[-1] ^ hub.garbles])
        hub.on_write()
        return self.reply(200)

    def do_POST(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        if "/paths-info/" in path:
            return self.do_GET()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if not hub.writer or self.headers.get("Authorization") != f"Bearer {hub.writer}":
            return self.reply(403)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo not in hub.heads:
                hub.push(repo, {".gitattributes": b"*.gguf filter=lfs"})
                hub.private[repo] = asked.get("private") or asked.get("visibility") == "private"
                hub.on_write()
            return self.reply(200, {"url": f"{hub.url}/{repo}"})
        if path.endswith("/objects/batch"):
            repo = path[1:].partition(".git/")[0]
            if hub.refusal:
                return self.reply(403, {"error": hub.refusal}, Content_Type="application/json")
            hub.history.append(("upload", repo, hub.gates.get(repo, False)))
            put = {"actions": {"upload": {"href": f"{hub.url}/upload?signature=secret"}}}
            asked = json.loads(body)["objects"]
            return self.reply(200, {"objects": [o | ({} if o["oid"] in hub.blobs else put) for o in asked]})
        if "/preupload/" in path:
            modes = {f["path"]: "lfs" if f["path"].endswith(LARGE) else "regular" for f in json.loads(body)["files"]}
            listed = [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
            return self.reply(200, {"files": listed})
        repo = re.fullmatch(r"/api/models/(.+)/commit/main", path)[1]
        hub.history.append(("commit", repo, hub.gates.get(repo, False)))
        files = dict(hub.commits[repo, hub.heads[repo]])
        for kind, value in (json.loads(line).values() for line in body.splitlines()):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else hub.blobs[value["oid"]]
        commit = hub.push(repo, files)
        hub.on_write()
        return self.reply(200, {"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})


@contextmanager
def serve(writer=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        server.hub.writer = writer
        server.hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
