"""Scripts rely on every flag and JSON key in released.txt. Add to it; never remove from it.

A line is `PLACE: KEY...`, or `PLACE = OTHER` where a place holds all that an earlier one does.
"""

import io
import json
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import httpx
import pytest
import typer

from console.cli import COMMANDS, application, main

FILES = {
    "recipe.toml": """
        [arms.off]
        [arms.paced]
        decode_priority = "paced"
        [[cells]]
        kind = "inject"
        background = 2
        prompt_tokens = 2048
        [[criteria]]
        metric = "stall_max_ms"
        expect = "better"
    """,
    "workload.toml": """
        [[cells]]
        kind = "rate"
        prompt_tokens = { p10 = 64, p90 = 1500 }
        output_tokens = 8
        qps = 20
        count = 3
    """,
    "trace.csv": "timestamp_s,input_tokens,output_tokens\n0,900,2\n0.1,900,2\n0.3,900,2",
    "geometry.json": '{"buckets": [{"layers": 3, "page_bytes": 8, "blocks": 2}]}',
    "tiny/config.json": '{"model_type": "gemma3_text", "max_position_embeddings": 4096}',
    "vllm.log": "INFO 03-01 10:00:00 Iteration(0): 1 context requests, 512 context tokens, "
    "3 generation requests, 3 generation tokens, iteration elapsed time: 40.25 ms",
}
SIMULATE = "--simulate rtx5090-qwen35"
# In the order in which they run. Each name starts with its command's, and heads its lines.
REPORTS = {
    "run": f"run recipe.toml {SIMULATE}",
    "runs": "runs",
    "stalls": "stalls last",
    "calibrate": "calibrate last",
    "show": "show 1",
    "ab": f"ab decode_priority=paced --recipe recipe.toml {SIMULATE}",
    "compare": "compare 1 1",
    "query": "query 'SELECT run_id, count(*) AS steps FROM steps'",
    "tune": f"tune workload.toml {SIMULATE} --goal 'lowest ITL max with TTFT p99 under 0.3 s'",
    "import": "import vllm.log",
    "show (an import)": "show last",
    "record": "record --duration 0 --url URL --slo 'TTFT p99 under 9 s'",
    "tune (a recording)": "tune last --no-prove --url URL",
    "request": "request injected-0-0",
    "clients": "clients last",
    "cache": "cache 1",
    "servers": "servers last",
    "findings": "findings 1 --slo 'ITL max under 1 ms'",
    "prune": "prune 2",
    "recipes": "recipes",
    "recipes (one)": "recipes quickstart",
    "plan-memory": "plan-memory --geometry geometry.json",
    "plan-memory (a model)": "plan-memory --model tiny --device cuda --memory 24GiB",
    "doctor": "doctor --model tiny --device cpu --kernels reference --url URL",
    "policy show": "policy show --url URL",
    "policy restore": "policy restore --url URL",
    "policy set": "policy set chunk=128 --url URL",
    "capacity": f"capacity trace.csv {SIMULATE} --slo 'TTFT p99 under 0.2 s'",
}
FINDINGS = (
    "change",
    "unidentified",
    "remedy",
    "prices",
)  # objects whose keys depend on what was measured


def flags():
    for name in (None, *COMMANDS):
        command = typer.main.get_command(application(name))
        for sub, each in [(None, command), *getattr(command, "commands", {}).items()]:
            words = " ".join(filter(None, ("stepdeck", name, sub)))
            names = [flag for p in each.params for flag in p.opts + p.secondary_opts]
            yield from ((words, flag) for flag in names if flag.startswith("-"))


def keys(value, place):
    """(where an object is, a key of it) for every object within `value`."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{place}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield place, key
            if key == "advice":  # by arm
                yield from keys(list(item.values()), f"{place}.{key}")
            elif key not in FINDINGS:
                yield from keys(item, f"{place}.{key}")


def released():
    pairs = []
    for line in Path(__file__).with_name("released.txt").read_text().splitlines():
        if " = " in line:
            place, other = line.split(" = ")
            within = [pair for pair in pairs if f"{pair[0]}.".startswith(f"{other}.")]
            assert within, f"no earlier line has {other}"
            pairs += [(place + inner.removeprefix(other), word) for inner, word in within]
        else:
            place, words = line.split(":")
            pairs += [(place, word) for word in words.split()]
    return pairs


def not_among(pairs, others):
    """The pairs that `others` lacks, as lines of released.txt."""
    words, others = defaultdict(dict), set(others)
    for place, word in pairs:
        if (place, word) not in others:
            words[place][word] = None
    return "\n".join(f"{place}: {' '.join(found)}" for place, found in words.items())


def printed(command):
    arguments = [*shlex.split(command), "--json"]
    if arguments[0] == "record":  # it would keep this process's signals
        return subprocess.check_output([sys.executable, "-m", "console", *arguments])
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit):
        main(arguments)
    return output.getvalue()


def routes(url):
    """Leaves the engine as a dead runner would, so that there is a policy to restore."""
    with httpx.Client(base_url=url, timeout=120) as http:

        def call(path, body=None):
            return (
                http.request("POST" if body else "GET", path, json=body).raise_for_status().json()
            )

        yield "POST /lease", call("/lease", {"holder": "runner", "ttl_s": 600})
        yield "POST /prefill_fairness", call("/prefill_fairness", {"prefill_compute_share": 0.5})
        yield "POST /policy", call("/policy", {"chunk": 256})
        call("/v1/completions", {"prompt": [5] * 8, "max_tokens": 16, "ignore_eos": True})
        call("/lease", {"holder": "runner", "ttl_s": 0.1})
        while not ((status := call("/status"))["lease"]["expired"] and status["idle"]):
            time.sleep(0.05)
        for path in ("/status", "/policy", "/prefill_fairness"):
            yield f"GET {path}", call(path)
        page = call("/telemetry")
        yield "GET /telemetry", page | {"events": []}
        yield from ((f"{event['type']} event", event) for event in page["events"])


@pytest.fixture
def replies(start_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", "history.db")
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    url = start_engine()
    found = list(routes(url))
    for name, command in REPORTS.items():
        found.append((name, json.loads(printed(command.replace("URL", url)))))
    return found


def test_every_released_flag_and_json_key_is_still_there(replies):
    present = [*flags(), *(pair for name, reply in replies for pair in keys(reply, name))]
    gone, new = not_among(released(), present), not_among(present, released())
    assert not gone, f"these were released, and are gone:\n{gone}"
    assert not new, f"these are new; add them to released.txt:\n{new}"


def test_every_command_with_json_is_guarded():
    guarded = {f"stepdeck {name.partition(' (')[0]}" for name in REPORTS}
    assert {command for command, flag in flags() if flag == "--json"} == guarded
