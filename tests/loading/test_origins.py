"""A machine needs, and downloads, only the files that it runs."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file

from outrider import resources
from outrider.config.options import EngineOptions
from outrider.layers.weights import total_bytes
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader
from outrider.runner.source import ModelSource, describe_model, open_model
from support import tiny_gguf
from support.helpers import cpu_llm

COMMIT, EARLY, LATE = "c" * 40, "model-1.safetensors", "model-2.safetensors"
LAST = "model.layers.5.mlp.up_proj.weight"


@pytest.fixture
def sharded(llama, tmp_path):
    """The embedding and three layers are in one shard, and the rest in another."""
    folder, tensors = tmp_path / "model", load_file(llama / "model.safetensors")
    shutil.copytree(llama, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    places = {n: EARLY if re.search(r"embed|layers\.[012]\.", n) else LATE for n in tensors}
    for shard in (EARLY, LATE):
        save_file({n: each for n, each in tensors.items() if places[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as the repository a/model, and notes which files were taken whole."""

    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        files = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*.*")}
        name, status = path.split("/", 5)[-1], 200
        headers = {"X-Repo-Commit": COMMIT}
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": each.stat().st_size, "oid": name}
                for name, each in files.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "a/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif name.endswith("safetensors") and self.server.troubles:
            status, body = self.server.troubles.pop(), b""
        elif name not in files:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        else:
            body = files[name].read_bytes()
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            elif self.command == "GET" and name.endswith(("safetensors", "gguf")):
                self.server.downloads.append(name)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.troubles = []  # the next answers for weights
        server.downloads, address = [], f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def opened(model, nnodes=1, action=open_model):
    """As a stage receives it."""
    options = EngineOptions(model=str(model), nnodes=nnodes, pipeline_parallel_size=2)
    source = action(Repository(options.model), options)
    return msgspec.msgpack.decode(msgspec.msgpack.encode(source), type=ModelSource)


def fetch(source, layers):
    weights = source.declare().weights(layers)
    TensorReader(source.index).fetch(name for weight in weights for name in weight.shapes())


def weight_bytes(source):
    model = source.declare()
    return total_bytes(model.weights(model.all_layers), source.precision)


def test_a_node_downloads_only_its_shards(hub, sharded):
    hub.folder = sharded
    source = opened("a/model", nnodes=2)
    assert (hub.downloads, source.index.origin.revision) == ([], COMMIT)
    source = source.on_this_machine("a/model")
    fetch(source, range(3, 6))
    assert hub.downloads == [LATE]
    assert torch.equal(
        TensorReader(source.index).read(LAST, (128, 64)), load_file(sharded / LATE)[LAST]
    )
    opened("a/model")
    assert hub.downloads == [LATE, EARLY]


def test_a_busy_hub_is_asked_again_and_a_refusal_is_named(hub, sharded, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    hub.folder, hub.troubles = sharded, [429, 503]
    opened("a/model", nnodes=2)
    assert not hub.troubles
    hub.troubles = [403] * 99
    for nodes in (1, 2):
        with pytest.raises(ValueError, match=r"the hub did not provide .*403"):
            opened("a/model", nodes)


def test_a_cached_model_starts_when_the_hubs_client_cannot(hub, sharded, monkeypatch):
    """As with a SOCKS proxy whose package is missing."""
    hub.folder = sharded
    expected = weight_bytes(opened("a/model"))
    monkeypatch.setattr(hf_api, "get_session", Mock(side_effect=ImportError("needs socksio")))
    assert weight_bytes(opened("a/model")) == expected
    with pytest.raises(ValueError, match="needs socksio"):
        opened("a/other")


def test_a_tag_downloads_one_model_and_a_plan_none(hub, llama, tmp_path):
    hub.folder = tmp_path / "files"
    (hub.folder / "Q8_0").mkdir(parents=True)
    tiny_gguf.convert(llama, hub.folder / "m-F32.gguf")
    tiny_gguf.convert(
        llama, hub.folder / "Q8_0/m-Q8_0.gguf", lambda _: "Q8_0", split_max_tensors=30
    )
    planned = opened("a/model:Q8_0", action=describe_model)
    assert hub.downloads == []
    assert weight_bytes(opened("a/model:Q8_0")) == weight_bytes(planned)
    assert hub.downloads == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    with pytest.raises(ValueError, match=r"several GGUF files; give a/model:TAG.*m-F32"):
        Repository("a/model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert weight_bytes(opened("a/model:Q8_0")) == weight_bytes(planned)


@pytest.mark.parametrize("model", ["a/model", "a/model:F32"])
def test_a_model_that_cannot_fit_is_not_downloaded(hub, llama, sharded, model, monkeypatch):
    hub.folder = sharded
    tiny_gguf.convert(llama, sharded / "m-F32.gguf")
    monkeypatch.setattr(resources, "free_memory", lambda: 1 << 20)
    monkeypatch.setattr(resources, "free_swap", lambda: 0)
    with pytest.raises(ValueError, match="does not fit"):
        cpu_llm(model)
    assert hub.downloads == []


def test_each_node_has_its_own_part_of_a_folder(sharded, tmp_path):
    other = shutil.copytree(sharded, tmp_path / "elsewhere")
    (sharded / LATE).unlink()
    source = opened(sharded, nnodes=2)
    fetch(source, range(3))
    with pytest.raises(ValueError, match=f"lacks the shards {LATE}"):
        fetch(source, range(3, 6))
    source = source.on_this_machine(str(other))
    assert torch.equal(
        TensorReader(source.index).read(LAST, (128, 64)), load_file(other / LATE)[LAST]
    )
    save_file(load_file(sharded / EARLY), other / EARLY, {"saved": "again"})
    with pytest.raises(ValueError, match=f"{EARLY} differs from"):
        fetch(source, range(3))
