"""A model hub on loopback that serves folders, with the real hub's routes, headers and errors."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

GOOD_TOKEN = "hf_good"


class MockHub:
    def __init__(self):
        self.repositories = {}  # (hub id, revision) -> {file name: content}
        self.gated = set()
        self.announced_commit = None  # as a mirror whose index is ahead of its files
        self.requests = []  # (method, path, Range header)
        self.stall_after = None  # bytes of a weights file to send before going quiet
        self.is_stalled = threading.Event()
        self.corrupts_weights = False
        self.refusal = lambda method, path: None  # a status to answer with, as a proxy would
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, hub_id, folder, revision="main"):
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        }
        self.repositories[hub_id, revision] = files
        self.repositories[hub_id, commit_of(revision)] = files
        return files

    def downloaded(self):
        return [
            path.split("/", 5)[5]
            for method, path, _ in self.requests
            if method == "GET" and "/resolve/" in path
        ]

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


def commit_of(revision):
    return revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()


def _entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content)}
    entry["oid"] = hashlib.sha1(content).hexdigest()
    if name.endswith((".safetensors", ".gguf")):
        sha256 = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(content), "pointerSize": 134}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_CONNECT(self):
        self._reply(403, b"")

    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path
        hub.requests.append((self.command, path, self.headers["Range"]))
        if status := hub.refusal(self.command, path):
            return self._reply(status, b"no")
        parts = [unquote(part) for part in path.removeprefix("/api/models").split("/")[1:]]
        hub_id = "/".join(parts[:2])
        route, revision, *name = parts[2:] or ["revision", "main"]
        if not any(known == hub_id for known, _ in hub.repositories):
            return self._reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        files = hub.repositories.get((hub_id, revision))
        if files is None:
            return self._reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if route == "revision":
            commit = hub.announced_commit or commit_of(revision)
            return self._reply(200, json.dumps({"id": hub_id, "sha": commit}).encode())
        if route == "tree":
            return self._reply(200, json.dumps([_entry(*file) for file in files.items()]).encode())
        if hub_id in hub.gated and self.headers["Authorization"] != f"Bearer {GOOD_TOKEN}":
            return self._reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        return self._send_file("/".join(name), files["/".join(name)], commit_of(revision))

    def _send_file(self, name, content, commit):
        hub = self.server.hub
        entry = _entry(name, content)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        status = 200
        if "lfs" in entry and hub.corrupts_weights:
            content = content[:-1] + bytes([content[-1] ^ 1])
        if self.headers["Range"]:
            start = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            status, content = 206, content[start:]
        self._reply(status, content, headers, hub.stall_after if "lfs" in entry else None)

    def _reply(self, status, body, headers=None, stall_after=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stall_after])
            if stall_after is not None:
                self.server.hub.is_stalled.set()
                self.server.hub.closing.wait()

    def log_message(self, *args):
        pass
