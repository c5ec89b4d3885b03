"""Follows the README and the guides as they are printed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_bridge.client import EngineClient
from tests.manual.pages import GUIDES, ROOT, missing
from tests.manual.reader import Reader
from tests.manual.users import flood, users_of, write_trace

ONE_SERVER = ["watch-vllm", "find-pauses", "test-a-change", "protect-tenants", "troubleshooting"]
QWEN3_8B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def serve_some(url, requests=24):
    """Waits until the server has ended so many more requests."""
    with EngineClient(url) as engine:
        after, ended = engine.status().last_seq, 0
        while ended < requests:
            page = engine.telemetry(after, wait=1)
            ended += sum(getattr(event, "phase", "") == "end" for event in page.events)
            after = page.next


def readme(reader):
    reader.follow(ROOT / "README.md")


def one_server(reader):
    def traffic():
        serve_some(reader.url())

    def users():
        reader.enter_context(users_of(reader.url()))

    def floods():
        flood(reader.url())

    world = {
        "watch-vllm": {"stepdeck attach": users, "stepdeck show": traffic},
        "test-a-change": {"stepdeck compare": traffic},
        "protect-tenants": {"stepdeck clients": floods},
    }
    for name in ONE_SERVER:
        reader.follow(GUIDES / f"{name}.md", world.get(name))


def fleet(reader):
    urls = [reader.url(port) for port in ("8001", "8002")]

    def users():
        for seed, url in enumerate(urls):
            reader.enter_context(users_of(url, seed))

    def traffic():
        serve_some(urls[0])

    world = {"stepdeck attach": users, "stepdeck servers": traffic, "stepdeck compare": traffic}
    reader.follow(GUIDES / "run-a-fleet.md", world)


def sizing(reader):
    model = reader.folder / "Qwen" / "Qwen3-8B"  # a folder of that name spares the download
    model.mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(QWEN3_8B))
    write_trace(reader.folder / "trace.csv")
    reader.follow(GUIDES / "size-a-deployment.md")


# `doctor`, in the troubleshooting guide, reads the default model.
JOURNEYS = [readme, pytest.param(one_server, marks=pytest.mark.real_model), fleet, sizing]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The selected journeys run side by side, since each mostly waits for simulated steps."""

    def travel(journey, folder):
        with Reader(folder) as reader:
            journey(reader)

    tests = [item for item in request.session.items if item.module is request.module]
    chosen = [test.callspec.params["journey"] for test in tests if hasattr(test, "callspec")]
    with ThreadPoolExecutor(len(chosen)) as pool:
        yield {
            journey: pool.submit(travel, journey, tmp_path_factory.mktemp(journey.__name__))
            for journey in chosen
        }


@pytest.mark.parametrize("journey", JOURNEYS)
def test_the_commands_work_and_print_what_is_shown(outcomes, journey):
    outcomes[journey].result()


def test_every_guide_is_followed():
    followed = {*ONE_SERVER, "run-a-fleet", "size-a-deployment"}
    assert {page.stem for page in GUIDES.iterdir()} == followed


def test_stale_output_is_noticed():
    shown = "Gaps in run 1\n gap  filled by\n─────\n184 ms  a prompt\n"
    assert not missing(shown, "Gaps in run 7\n  gap   filled by\n───\n1.2 s  a pause", exact=False)
    assert missing(shown, "Gaps in run 1\n gap  cause\n─────\n184 ms  a prompt", exact=False)
    assert missing(shown, shown.replace("184", "185"), exact=True)
