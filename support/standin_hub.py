"""A stand-in for the Hugging Face Hub, on loopback: the few endpoints that reading and writing a repository need."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LARGE = (".safetensors", ".bin", ".gguf")


class Hub:
    def __init__(self):
        self.commits, self.heads, self.requests = {}, {}, []
        self.token = None  # if set, every repository is private
        self.stop_at_byte = None  # if set, weights are cut off there and the rest is refused
        self.troubles = {}  # by the end of a path: what its next GETs meet, each a status or "cut"
        self.gated = False
        self.writer = None  # the token that may write
        self.blobs, self.uploads, self.private = {}, [], {}
        self.uploads_left = None  # if set, later ones are refused

    def push(self, repo, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[repo, commit], self.heads[repo] = files, commit
        return commit

    def files(self, repo):
        return self.commits[repo, self.heads[repo]]

    def fetched(self, suffix):
        """The name and the first byte of each download."""
        gets = [(path, start) for method, path, start in self.requests if method == "GET" and "/resolve/" in path]
        return [(path.rpartition("/")[2], start) for path, start in gets if path.endswith(suffix)]

    def environment(self, folder):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(folder / "hf"), "HF_HUB_CACHE": str(folder / "hf/hub")} | {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "",
        }


def _git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": _git_id(data)}
    if name.endswith(LARGE):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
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
        if repo not in hub.heads or (hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}"):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if hub.gated:
            return self.reply(403, X_Error_Code="GatedRepo")
        waiting = (left for end, left in hub.troubles.items() if left and self.command == "GET" and path.endswith(end))
        if (trouble := next(waiting, [None]).pop(0)) not in (None, "cut"):
            return self.reply(trouble)
        commit = hub.heads[repo] if revision in (None, "main") else revision
        if (repo, commit) not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[repo, commit]
        if action in (None, "revision"):
            return self.reply(200, {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if action == "paths-info":
            return self.reply(200, [_entry(file, data) for file, data in files.items() if file in posted])
        if action == "tree" and not name:
            return self.reply(200, [_entry(*file) for file in files.items()])
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

        entry, start = _entry(name, files[name]), int(first)
        body = files[name][start : int(last) + 1 if last else None]
        headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X_Repo_Commit": commit}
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
        if hub.uploads_left is not None and len(hub.uploads) >= hub.uploads_left:
            return self.reply(400)
        hub.uploads.append(digest := hashlib.sha256(data).hexdigest())
        hub.blobs[digest] = data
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
            return self.reply(200, {"url": f"{hub.url}/{repo}"})
        if path.endswith("/objects/batch"):
            put = {"actions": {"upload": {"href": f"{hub.url}/upload?signature=secret"}}}
            asked = json.loads(body)["objects"]
            return self.reply(200, {"objects": [o | ({} if o["oid"] in hub.blobs else put) for o in asked]})
        if "/preupload/" in path:
            modes = {f["path"]: "lfs" if f["path"].endswith(LARGE) else "regular" for f in json.loads(body)["files"]}
            listed = [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
            return self.reply(200, {"files": listed})
        repo = re.fullmatch(r"/api/models/(.+)/commit/main", path)[1]
        files = dict(hub.commits[repo, hub.heads[repo]])
        for kind, value in (json.loads(line).values() for line in body.splitlines()):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else hub.blobs[value["oid"]]
        commit = hub.push(repo, files)
        return self.reply(200, {"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        server.hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
