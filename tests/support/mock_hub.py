"""A Hub on loopback that keeps one repository in memory, as both a data set and a model."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.forks import forked

# The libraries read their endpoint on import, hence a process of its own.
PREAMBLE = """
import json, sys
import datasets, huggingface_hub

assert datasets.config.HF_ENDPOINT == huggingface_hub.constants.ENDPOINT == sys.argv[1]
assert sys.argv[1].startswith("http://127.0.0.1:")

datasets.config.USE_PARQUET_EXPORT = False  # the data set viewer lives on another host
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0.2  # after each pass over streamed Parquet; by default 5 seconds

def stay_on_loopback(event, args):
    assert event != "socket.getaddrinfo" or args[0] == "127.0.0.1", args

sys.addaudithook(stay_on_loopback)
"""


@contextmanager
def mock_hub(repo_id, files):
    """Yields the endpoint. `files` maps names, without folders, to bytes, and takes what is uploaded.

    As on the Hub, each revision has a name of its own. A repository is public unless it was created as private.
    """
    settings = {}

    def revision():
        return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()

    def entries():
        return [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            form = parse_qs(body)
            _, found, route = unquote(urlsplit(self.path).path).partition(repo_id)
            action, _, name = [*route.strip("/").split("/", 2), "", ""][:3]
            if self.path in ("/api/whoami-v2", "/api/validate-yaml"):
                self.reply(b'{"name": "someone", "warnings": [], "errors": []}')
            elif self.path == "/api/repos/create":
                asked = json.loads(body)
                settings.setdefault(
                    "private", not files and bool(asked.get("private") or asked.get("visibility") == "private")
                )
                self.reply(json.dumps({"url": f"http://{self.headers['Host']}/{repo_id}"}).encode())
            elif not found:
                self.reply(b"{}", 404, "RepoNotFound")
            elif action == "auth-check":
                self.reply(b"{}", *(() if files or settings else (404, "RepoNotFound")))
            elif action == "preupload":
                modes = [
                    entry | {"uploadMode": "regular", "shouldIgnore": False} for entry in json.loads(body)["files"]
                ]
                self.reply(json.dumps({"files": modes}).encode())
            elif action == "commit":
                lines = list(map(json.loads, body.splitlines()))
                for deletion in (line["value"] for line in lines if line["key"] == "deletedFile"):
                    del files[deletion["path"]]
                uploads = [line["value"] for line in lines if line["key"] == "file"]
                files.update({upload["path"]: base64.b64decode(upload["content"]) for upload in uploads})
                url = f"http://{self.headers['Host']}/{repo_id}/commit/{revision()}"
                self.reply(json.dumps({"commitUrl": url, "commitOid": revision()}).encode())
            elif action in ("", "revision"):
                info = {
                    "id": repo_id,
                    "sha": revision(),
                    "siblings": [{"rfilename": name} for name in files],
                } | settings
                self.reply(json.dumps(info).encode())
            elif action == "tree" and not name:
                self.reply(json.dumps(entries()).encode())
            elif action == "paths-info":
                self.reply(json.dumps([entry for entry in entries() if entry["path"] in form["paths"]]).encode())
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
            self.send_header("X-Repo-Commit", revision())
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


def run_client(client, files, tmp_path):
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()}
    with mock_hub("someone/tales", files) as endpoint:
        env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # the counter has an address of its own
        return json.loads(forked("-c", PREAMBLE + client, endpoint, cwd=tmp_path, env=env))
