"""Against a small hub on loopback. The hub's client reads its address at import, hence children."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engine_bridge.checkpoint.hub import _fetch
from engine_bridge.checkpoint.locate import locate
from engine_bridge.protocol.errors import BadInput
from tests.engine_bridge.native.runtime.tiny import CONFIGS

COMMIT = "a" * 40
TEXT = {"config.json": json.dumps(CONFIGS["llama"]), "tokenizer.json": "{}", "modeling.py": "1/0"}
SHARDS = {"one.safetensors": "1" * 2000, "two.safetensors": "2" * 2000}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))})}
CHAT = {"tokenizer_config.json": "{}", "chat_template.jinja": "x", "generation_config.json": "{}"}
MODELS = {
    "some/sharded": TEXT | SHARDS | INDEX | {"pytorch_model.bin": "x", "all.safetensors": "x"},
    "some/chatty": TEXT | CHAT | {"model.safetensors": "x"},
    "some/untokenized": {"config.json": TEXT["config.json"], "model.safetensors": "x"},
    "some/pickled": TEXT | {"pytorch_model.bin": "x"},
    "some/other": {"config.json": '{"model_type": "gpt2"}', "model.safetensors": "x"},
}
CHILD = """
import json, sys
from engine_bridge.checkpoint.locate import locate
from engine_bridge.protocol.errors import StepdeckError
for model in sys.argv[2:]:
    reports = []
    try:
        folder = locate(model, sys.argv[1] == "True", lambda *report: reports.append(report))
        print(json.dumps({"files": sorted(p.name for p in folder.iterdir()), "reports": reports}))
    except StepdeckError as error:
        print(json.dumps({"error": str(error), "code": error.exit_code}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested.append(self.path)
        parts = self.path.removeprefix("/api/models").split("?")[0].split("/")
        model = "/".join(parts[1:3])
        if model not in MODELS:
            code = "GatedRepo" if model == "some/gated" else "RepoNotFound"
            return self.reply(401, b"", {"X-Error-Code": code})
        if parts[3] == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(text), "oid": COMMIT}
                for name, text in MODELS[model].items()
            ]
            return self.reply(200, json.dumps(listing).encode(), {})
        body = MODELS[model][parts[5]].encode()
        etag = hashlib.sha1(body).hexdigest()
        return self.reply(200, body, {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    def run(*models, weights=True, **variables):
        kept = {k: v for k, v in os.environ.items() if not k.upper().startswith("HF_")}
        address = f"http://127.0.0.1:{server.server_port}"
        ours = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": address, "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", CHILD, str(weights), *models]
        child = subprocess.run(command, env=kept | ours | variables, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        return [json.loads(line) for line in child.stdout.splitlines()]

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        run.requested = server.requested = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    (text,) = hub("some/sharded", weights=False)
    assert text["files"] == ["config.json", "tokenizer.json"]
    (whole,) = hub("some/sharded")
    assert whole["files"] == sorted(["config.json", "tokenizer.json", *INDEX, *SHARDS])
    assert ["Downloading two.safetensors (2 of 2), 1.95 KiB", 1.0] in whole["reports"]
    hub.requested.clear()
    assert hub("some/sharded") == [{"files": whole["files"], "reports": []}]
    assert not hub.requested


def test_refusals_come_before_any_weights(hub):
    causes = {
        "some/pickled": "never loaded",
        "some/other": "'gpt2' is not supported",
        "some/untokenized": "has no tokenizer.json",
        "some/gated": "accept its terms",
        "some/misspelt": "neither a folder nor a model on the hub",
    }
    for result, cause in zip(hub(*causes), causes.values(), strict=True):
        assert cause in result["error"]
        assert result["code"] == 2
    assert not [path for path in hub.requested if path.endswith((".bin", ".safetensors", ".py"))]


def test_a_cache_that_another_program_left_incomplete_is_completed(hub, tmp_path):
    (whole,) = hub("some/chatty")
    for name in CHAT:
        next(tmp_path.rglob(f"snapshots/*/{name}")).unlink()
    (offline,) = hub("some/chatty", HF_HUB_OFFLINE="1")
    assert offline["code"] == 4 and all(name in offline["error"] for name in CHAT)
    (as_it_is,) = hub(offline["error"].rpartition("--model ")[2], HF_HUB_OFFLINE="1")
    assert as_it_is["files"] == ["config.json", "model.safetensors", "tokenizer.json"]
    hub.requested.clear()
    assert hub("some/chatty")[0]["files"] == whole["files"]
    assert not [path for path in hub.requested if "/main/" in path or "safetensors" in path]


def test_progress_only_rises_under_xets_two_bars(monkeypatch):
    def download(model, name, revision, tqdm_class):
        disk, network = tqdm_class(total=100), tqdm_class(total=100)
        for bar, size in ((network, 60), (disk, 20), (network, 15), (disk, 80)):
            bar.total += bar is network  # Xet raises that bar's total as it goes
            bar.update(size)
        return name

    reports = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    _fetch("some/model", "file", None, lambda *report: reports.append(report))
    assert reports == [(0.6, 100), (0.6, 100), (0.75, 100), (1, 100)]


def test_offline_with_nothing_cached(hub):
    (result,) = hub("some/sharded", HF_HUB_OFFLINE="1")
    assert "not in the cache and cannot be downloaded" in result["error"]
    assert not hub.requested


def test_paths_that_are_no_model(tmp_path):
    (tmp_path / "model.gguf").touch()
    for model, cause in {
        str(tmp_path): "has no readable config.json",
        str(tmp_path / "model.gguf"): "is a file",
        str(tmp_path / "absent"): "neither a folder nor a hub name",
        str(tmp_path / ("x" * 5000)): "neither a folder nor a hub name",
        "~nobody-at-all/model": "neither a folder nor a hub name",
        "": "neither a folder nor a hub name",
    }.items():
        with pytest.raises(BadInput, match=cause):
            locate(model)
