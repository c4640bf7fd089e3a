"""Fetching weights from a stand-in for the Hub, which this file serves on the loopback address."""

import io
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub
import pytest
import torch

from mpcache import MpcacheError
from mpcache.backbones import checkpoints, loading
from mpcache.backbones.checkpoints import Repository

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": f'"{len(content or "")}"',
            "Content-Length": len(content or ""),
        }
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if content is None else {})).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if not self.server.drops:
            self.wfile.write(content)

    def log_message(self, *_): ...


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server, weights = ThreadingHTTPServer(("127.0.0.1", 0), Hub), io.BytesIO()
    torch.save({"weight": torch.ones(2)}, weights)
    server.files = {"config.json": json.dumps({}).encode(), "pytorch_model.bin": weights.getvalue()}
    server.drops = False
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.download = partial(
        huggingface_hub.hf_hub_download, endpoint=endpoint, cache_dir=tmp_path, token=False
    )
    monkeypatch.setattr(checkpoints, "hf_hub_download", server.download)
    monkeypatch.setattr("huggingface_hub.file_download.time", mock.Mock())  # it sleeps between its retries
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_a_dropped_download_gets_a_message(hub, monkeypatch):
    hub.drops = True
    with pytest.raises(MpcacheError, match=r"pytorch_model\.bin cannot be fetched.*Check the name and the"):
        Repository("me/model").weights()
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda *_, **__: hub.download("me/model", "config.json")
    )
    with pytest.raises(MpcacheError, match="test_vit cannot be fetched"):
        loading.create("test_vit", {}, pretrained=True)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cached_model_with_only_a_bin_file_loads_offline(revision, hub, monkeypatch):
    hub.download("me/model", "pytorch_model.bin")
    monkeypatch.setattr(checkpoints, "hf_hub_download", partial(hub.download, local_files_only=True))
    assert Repository("me/model", revision).weights()["weight"].tolist() == [1, 1]
    with pytest.raises(MpcacheError, match=r"model\.safetensors cannot be fetched"):
        Repository("me/other").weights()


def test_offline_a_missing_optional_file_is_passed_over(hub, monkeypatch):
    hub.files["processor_config.json"] = b'{"image_processor": {"size": 7}}'
    repository = Repository("me/model")
    assert repository.image_processor() == {"size": 7}
    monkeypatch.setattr(checkpoints, "hf_hub_download", partial(hub.download, local_files_only=True))
    for revision in (None, repository.revision):
        assert Repository("me/model", revision).image_processor() == {"size": 7}
