"""Loading by id, from a hub that the test serves itself."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants

from quant import QuantplanError
from quant.sources.models.loading import load_model
from tests import zoo

_FAULTS = {"gated": (401, "GatedRepo"), "absent": (401, "RepoNotFound"), "down": (502, "")}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `NAME/REVISION` of tmp_path as that revision of acme/NAME."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, revision, filename = [*self.path.split("/", 5)[2:], "", "", ""][:4]
            folders = {hashlib.sha1(bytes(each)).hexdigest(): each for each in (tmp_path / name).glob("*")}
            folder = folders.get(revision, tmp_path / name / revision)
            fault = (404, "EntryNotFound" if folder.is_dir() else "RevisionNotFound")
            status, code = (200, "") if (folder / filename).is_file() else _FAULTS.get(name, fault)
            body = (folder / filename).read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", hashlib.sha1(bytes(folder)).hexdigest())
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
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


@pytest.mark.parametrize(
    ("name", "message"), [("gated", "is gated.*log in"), ("absent", "Cannot find"), ("down", "Cannot reach the hub")]
)
def test_each_fault_has_its_own_message(name, message, hub):
    with pytest.raises(QuantplanError, match=message):
        load_model(f"acme/{name}")


def test_a_revision_and_the_cache_without_a_network(hub, monkeypatch):
    models = {revision: zoo.llama()[0] for revision in ("main", "v1")}
    for revision, model in models.items():
        model.save_pretrained(hub / "llama" / revision, max_shard_size="50KB")
    with pytest.raises(QuantplanError, match="has no revision 'v2'"):
        load_model("acme/llama", revision="v2")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        source = load_model("acme/llama", revision="v1", lazy=True)
        assert source.read("lm_head.weight").equal(models["v1"].lm_head.weight)
    assert load_model("acme/llama", revision="v1").model.lm_head.weight.equal(models["v1"].lm_head.weight)
    with pytest.raises(QuantplanError, match="Cannot reach the hub"):
        load_model("acme/llama")


def test_no_service_is_asked_to_convert_pickled_weights(hub, monkeypatch):
    model, _ = zoo.llama()
    model.config.save_pretrained(hub / "old" / "main")
    torch.save(model.state_dict(), hub / "old" / "main" / "pytorch_model.bin")
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *args, **kwargs: asked.append(args))
    with pytest.raises(QuantplanError, match="--allow-pickle"):
        load_model("acme/old")
    assert load_model("acme/old", allow_pickle=True).model.lm_head.weight.equal(model.lm_head.weight)
    assert not asked
