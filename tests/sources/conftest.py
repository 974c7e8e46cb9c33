import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

_FAULTS = {"gated": (401, "GatedRepo"), "absent": (401, "RepoNotFound"), "down": (502, "")}


def _commit(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


def _entry(path, folder):
    kind = {"type": "directory"} if path.is_dir() else {"type": "file", "size": path.stat().st_size}
    return {"path": path.relative_to(folder).as_posix(), "oid": _commit(path), **kind}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path).removeprefix("/api").removeprefix("/models").removeprefix("/datasets")
        name, action, revision, filename = [*path.split("/", 5)[2:], "", "", "", ""][:4]
        folders = {_commit(each): each for each in (self.server.root / name).glob("*")}
        folder = folders.get(revision, self.server.root / name / (revision or "main"))
        place, status, code, body = folder / filename, 200, "", b""
        if (self.server.root / "outage").exists():
            status = 502
        elif not place.exists():
            status, code = _FAULTS.get(name, (404, "EntryNotFound" if folder.is_dir() else "RevisionNotFound"))
        elif action == "resolve":
            body = place.read_bytes()
        elif action == "tree":
            found = place.rglob("*") if "recursive=true" in url.query.lower() else place.iterdir()
            body = json.dumps([_entry(each, folder) for each in found]).encode()
        elif action == "paths-info":
            wanted = self.rfile.read(int(self.headers["Content-Length"])).decode()
            entries = (_entry(each, folder) for each in folder.rglob("*"))
            body = json.dumps([each for each in entries if f"={each['path']}&" in f"{unquote(wanted)}&"]).encode()
        else:
            body = json.dumps({"id": f"acme/{name}", "sha": _commit(folder)}).encode()
        self.send_response(status)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if first_to_last := self.headers.get("Range", "").removeprefix("bytes="):
            first, last = first_to_last.split("-")
            body = body[int(first) : int(last or len(body)) + 1]
        if status == 200 or not (self.server.root / "mirror").exists():
            self.send_header("X-Repo-Commit", _commit(folder))
            self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `NAME/REVISION` of tmp_path as that revision of acme/NAME, unless there is a file `outage`.

    With a file `mirror`, it does not say what is missing.
    """
    server = HTTPServer(("127.0.0.1", 0), _Hub)
    server.root = tmp_path
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield tmp_path
    server.shutdown()
    server.server_close()
