"""Models by hub id, from a stand-in for the hub on this machine."""

import hashlib
import json
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import huggingface_hub.file_download
import pytest
import torch

from outgrow.cli import main
from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.formats.tensors import read_box
from outgrow.llm.models import hub
from tests.cli.runs import PLAIN, metrics, plain_loss, write_rows
from tests.support import tiny

COMMIT, NEWER = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        revision = rest[1] if rest[1:] else "main"
        self.commit = self.server.refs.get(revision, revision)
        folder = self.server.folder / (f"{name}-newer" if self.commit == NEWER else name)
        api = self.path.startswith("/api/")
        if self.server.drops(self):
            self.close_connection = True
        elif self.commit not in (COMMIT, NEWER):
            self.answer(404, error="RevisionNotFound")
        elif not folder.is_dir():
            self.answer(401, error="RepoNotFound")
        elif api and rest[:1] == ["tree"]:
            files = [
                {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": p.name} for p in folder.iterdir()
            ]
            self.answer(200, json.dumps(files).encode())
        elif api:
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            self.answer(200, json.dumps({"id": f"us/{name}", "sha": self.commit, "siblings": siblings}).encode())
        elif name == "gated":
            self.answer(401, error="GatedRepo")
        elif (folder / rest[-1]).is_file():
            self.answer(200, (folder / rest[-1]).read_bytes())
        else:
            self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": self.commit}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tmp_path / "hub", []
        server.refs, server.drops = {"main": COMMIT}, lambda request: False
        impatient = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        for retrying in (huggingface_hub.utils._http, huggingface_hub.file_download):
            monkeypatch.setattr(retrying, "time", impatient)
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    hub._snapshot.cache_clear()


def test_a_sharded_model_downloads_once_and_then_trains_offline(server, tmp_path, monkeypatch):
    model = tiny.model("qwen2")
    model.save_pretrained(server.folder / "shards", max_shard_size="20KB")
    tiny.tokenizer().save_pretrained(server.folder / "shards")
    assert len(list((server.folder / "shards").glob("*.safetensors"))) > 1
    want, asked = plain_loss(model, write_rows(tmp_path / "data.jsonl", [9, 20])).item(), []
    for out in ("first", "cached", "offline"):
        hub._snapshot.cache_clear()
        server.requests.clear()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", out == "offline")
        assert main(["finetune", "us/shards", "data.jsonl", "--out", out, *PLAIN.split()]) == 0
        assert metrics(tmp_path / out)[0]["loss"] == pytest.approx(want, rel=1e-5)
        assert (tmp_path / out / "chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE
        asked.append(len(server.requests))
    assert asked[0] > 5 and asked[1:] == [1, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "is gated. Accept its terms"), ("absent", "Check the name"), ("pickled", "no safetensors weights")],
)
def test_what_the_hub_will_not_give_is_one_line(server, tmp_path, capsys, name, message):
    for served in ("gated", "pickled"):
        tiny.config().save_pretrained(server.folder / served)
        torch.save({}, server.folder / served / "pytorch_model.bin")
    write_rows(tmp_path / "data.jsonl", [9])
    assert main(["finetune", f"us/{name}", "data.jsonl", "--out", "out"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not any(path.endswith(".bin") for path in server.requests)


def serve_two_commits(server, shard_size="20KB"):
    """Returns the embedding of each."""
    models = [tiny.model("qwen2"), tiny.model("qwen2", initializer_range=1.0)]
    for name, model in zip(("model", "model-newer"), models, strict=True):
        model.save_pretrained(server.folder / name, max_shard_size=shard_size)
    return [model.model.embed_tokens.weight for model in models]


def embedding_in(source):
    with open_weights(source) as weights:
        return read_box(weights.tensors["model.embed_tokens.weight"])


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
@pytest.mark.parametrize("fault", ["offline", "no answer", "no download"])
def test_weights_that_cannot_be_fetched_are_not_said_to_be_absent(server, monkeypatch, shard_size, fault):
    want, _ = serve_two_commits(server, shard_size)
    hub.model_folder("us/model")
    with monkeypatch.context() as patch:
        methods = {"offline": (), "no answer": ("HEAD", "GET"), "no download": ("GET",)}[fault]
        patch.setattr(server, "drops", lambda request: request.command in methods)
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", fault == "offline")
        for fetch in (hub.weights_folder, open_weights):
            with pytest.raises(InputError, match=r"safetensors of 'us/model' is not in the local cache.*connection"):
                fetch("us/model")
    assert embedding_in(hub.weights_folder("us/model")).equal(want)


def test_a_chat_template_that_has_not_arrived_is_not_done_without(server):
    serve_two_commits(server)
    tiny.tokenizer().save_pretrained(server.folder / "model")
    server.drops = lambda request: request.path.endswith(".jinja")
    with pytest.raises(InputError, match=r"chat_template\.jinja of 'us/model' is not in the local cache"):
        hub.model_folder("us/model")


def test_the_weights_are_those_of_the_configs_commit(server):
    want, _ = serve_two_commits(server)
    folder = hub.model_folder("us/model")
    server.refs["main"] = NEWER
    assert hub.weights_folder("us/model") == folder and embedding_in(folder).equal(want)


def test_the_shards_are_those_of_the_indexs_commit(server):
    def moves_on(request):
        if "-of-" in request.path:
            server.refs["main"] = NEWER

    want, _ = serve_two_commits(server)
    server.drops = moves_on
    assert embedding_in("us/model").equal(want)


def test_a_revision_pins_the_model(server):
    older, newer = serve_two_commits(server)
    server.refs = {"main": NEWER, "v1.0": COMMIT}
    for name, want in {"us/model": newer, "us/model@v1.0": older, f"us/model@{COMMIT}": older}.items():
        assert embedding_in(hub.weights_folder(name)).equal(want) and embedding_in(name).equal(want)
    with pytest.raises(InputError, match="has no branch, tag or commit 'v9'"):
        hub.model_folder("us/model@v9")
