"""A read-only Hub on loopback that serves one repository from memory, as both a data set and a model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40


@contextmanager
def mock_hub(repo_id, files):
    """Yields the endpoint. `files` maps names, without folders, to bytes."""
    entries = [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            _, found, route = unquote(urlsplit(self.path).path).partition(repo_id)
            action, _, name = [*route.strip("/").split("/", 2), "", ""][:3]
            if not found:
                self.reply(b"{}", 404, "RepoNotFound")
            elif action in ("", "revision"):
                info = {"id": repo_id, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                self.reply(json.dumps(info).encode())
            elif action == "tree" and not name:
                self.reply(json.dumps(entries).encode())
            elif action == "paths-info":
                self.reply(json.dumps([entry for entry in entries if entry["path"] in form["paths"]]).encode())
            elif action == "resolve" and name in files:
                # Streaming reads files in pieces.
                span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
                self.reply(files[name][int(span[1]) : int(span[2]) + 1] if span else files[name], 206 if span else 200)
            else:
                self.reply(b"{}", 404, "EntryNotFound")

        do_GET = do_HEAD = do_POST = answer

        def reply(self, body, status=200, error=None):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            if error:
                self.send_header("X-Error-Code", error)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
