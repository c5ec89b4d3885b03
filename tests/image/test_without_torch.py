"""`make test-image`: what the Dockerfile installs runs every command but our own engine."""

import json
import os
import subprocess
import tomllib

import httpx
import pytest

from tests.engine_bridge.calls import Caller, eventually, free_port
from tests.image.dockerfile import PREFIX, SOURCE, build, stages

# The engine's runtime needs torch, and the plug-in runs in vLLM's environment.
IMPORT_THE_REST = """
import importlib, pathlib, console
root = pathlib.Path(console.__file__).parents[1]
for package in ("console", "recipes", "storage", "engine_bridge"):
    for path in (root / package).rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        if not {"runtime", "vllm_plugin", "__main__", "__init__"} & set(parts):
            importlib.import_module(".".join(parts))
"""
RECIPE = """repeats = 1
[[cells]]
kind = "closed"
prompt_tokens = 200
output_tokens = 8
concurrency = 4
count = 12
"""
MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class Image:
    def __init__(self, root):
        self.programs, self.folder = build(root), root / "data"
        (self.folder / "model").mkdir(parents=True)
        (self.folder / "model" / "config.json").write_text(json.dumps(MODEL))
        (self.folder / "small.toml").write_text(RECIPE)
        own = {"PATH": str(self.programs), "PYTHONPATH": "", "STEPDECK_DB": "history.db"}
        self.place = {"cwd": self.folder, "env": os.environ | own | {"HF_HUB_OFFLINE": "1"}}

    def run(self, *words, code=0):
        done = subprocess.run(words, capture_output=True, text=True, **self.place)
        assert done.returncode == code, f"{words}: {done.stderr}"
        return " ".join((done.stderr if code else done.stdout).split())

    def stepdeck(self, line, code=0):
        return self.run("stepdeck", *line.split(), code=code)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def url(image, fast_cost):
    """A simulated server, run by the image."""
    port = free_port()
    command = ["stepdeck", "serve", "--simulate", fast_cost, "--port", str(port)]
    with subprocess.Popen(command, **image.place) as server:

        def answers():
            assert server.poll() is None
            try:
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
            except httpx.TransportError:
                return False

        try:
            eventually(answers)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_only_the_image_lacks_torch(image):
    declared = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(each.startswith("torch") for each in declared)
    assert "No module named 'torch'" in image.run("python", "-c", "import torch", code=1)
    assert ("COPY", f"--from=build {PREFIX} {PREFIX}") in stages()[-1]


def test_every_module_outside_the_engine_imports(image):
    image.run("python", "-c", IMPORT_THE_REST)


def test_a_server_is_switched_tested_recorded_and_read(image, url):
    Caller(url).complete([1] * 300, user="rag")
    image.stepdeck(f"policy set chunk=64 --url {url}")
    image.stepdeck(f"run small.toml --url {url}")
    image.stepdeck(f"record --url {url} --duration 0 --metrics-port {free_port()}")
    assert "rag" in image.stepdeck("clients")
    for line in ("show last", "compare 1 2", "calibrate last", "export last -o report.html"):
        image.stepdeck(line)
    image.stepdeck("export last -o steps.parquet")


def test_sizing_needs_no_torch(image):
    assert "weights" in image.stepdeck("plan-memory --model model --device cuda --memory 24GiB")


@pytest.mark.parametrize("line", ["serve --port 0", "run small.toml", "plan-memory"])
def test_our_engine_says_what_is_missing(image, line):
    assert "needs torch, which is not installed" in image.stepdeck(f"{line} --model model", code=4)


def test_doctor_takes_it_for_a_choice(image, url):
    checks = json.loads(image.stepdeck(f"doctor --json --url {url}"))["checks"]
    assert [each["name"] for each in checks if each["state"] != "ok"] == ["torch"]
