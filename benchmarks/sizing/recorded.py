"""Decode steps, lone prompts and KV pools, from recordings of vLLM on an H100."""

import gzip
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from benchmarks.sizing.figures import Figure, Setup
from engine_bridge.step.curve import StepCurve
from engine_bridge.step.pipeline import StepPipeline
from engine_bridge.step.work import StepWork

_LEAST_STEPS, _LEAST_PROMPTS, _MOST_CHUNKS = 10, 2, 3


class Recording(NamedTuple):
    histories: tuple[str, ...]
    folder: str  # of its config
    slots: int
    context: int
    pool_tokens: int  # as vLLM logged it


RECORDINGS = {
    "llama-3.1-8b": Recording(
        ("dense-live-0.26", "dense-inject-0.26"), "llama-8b-shape", 1024, 65536, 464_816
    ),
    "qwen3-30b-a3b": Recording(("experts-0.26",), "qwen3-30b-a3b-shape", 128, 32768, 158_752),
    "qwen3.5-9b": Recording(("hybrid-0.35",), "qwen3.5-9b-shape", 128, 32768, 1_688_429),
}


def extract(folder: Path, recording: Recording) -> dict[str, list[Any]]:
    """For each doubling of the decodes, and of a prompt's length, the one with the median time."""
    steps, waits = [], {}
    for name in recording.histories:
        own_steps, own_waits = _read(folder / f"{name}.db.gz")
        steps += [(*step[1:4], json.loads(step[4] or "[]")) for step in own_steps]
        waits.update(own_waits)
    return {"decodes": _decodes(steps), "prompts": _lone_prompts(steps, waits)}


def _read(packed: Path) -> tuple[list[Any], list[Any]]:
    with NamedTemporaryFile() as copy:
        copy.write(gzip.decompress(packed.read_bytes()))
        copy.flush()
        with closing(sqlite3.connect(copy.name)) as history:
            steps = history.execute(
                "SELECT DISTINCT seq, duration_ms, decode_reqs, decode_context_tokens, prefills "
                "FROM steps WHERE coalesce(arm, 'stock') = 'stock' ORDER BY seq"
            ).fetchall()
            waits = history.execute(
                "SELECT request_id, ttft_ms - queue_ms FROM requests "
                "WHERE ttft_ms IS NOT NULL AND cached_tokens = 0"
            ).fetchall()
    return steps, waits


def _decodes(steps: list[Any]) -> list[Any]:
    """[ms, decodes, context], of steps with no prompt in them or next to them."""
    groups = defaultdict(list)
    for before, (ms, decodes, context, prompts), after in zip(
        steps, steps[1:], steps[2:], strict=False
    ):
        if decodes and not (before[3] or prompts or after[3]):
            groups[decodes.bit_length()].append([round(ms, 2), decodes, context])
    return _medians(groups, _LEAST_STEPS)


def _lone_prompts(steps: list[Any], waits: Mapping[str, float]) -> list[Any]:
    """[ms from admission to the first token, decodes, context, chunks], of prompts that shared no
    step with another and followed none."""
    places = defaultdict(list)
    for index, step in enumerate(steps):
        for prompt in step[3]:
            places[prompt["request_id"]].append(index)
    groups = defaultdict(list)
    for request, own in places.items():
        around = steps[max(own[0] - 1, 0) : own[-1] + 2]
        alone = sum(len(step[3]) for step in around) == len(own) == len(around) - 2
        if alone and request in waits and len(own) <= _MOST_CHUNKS:
            chunks = [steps[index][3][0]["tokens"] for index in own]
            row = [round(waits[request], 1), *steps[own[0]][1:3], chunks]
            groups[sum(chunks).bit_length()].append(row)
    return _medians(groups, _LEAST_PROMPTS)


def _medians(groups: Mapping[int, list[Any]], least: int) -> list[Any]:
    large = [rows for _, rows in sorted(groups.items()) if len(rows) >= least]
    return [sorted(rows)[(len(rows) - 1) // 2] for rows in large]


def setup_of(model: str, config: Mapping[str, Any]) -> Setup:
    recording = RECORDINGS[model]
    return Setup.of(model, config, "h100", recording.slots, max_model_len=recording.context)


def pool_error(setup: Setup) -> float:
    """vLLM counts a pool in tokens of requests that fill the context."""
    recording, pool = RECORDINGS[setup.name], setup.pool
    requests = pool.blocks / pool.layout.peak_blocks(recording.context, recording.context)
    return requests * recording.context / recording.pool_tokens - 1


def figures_of(setup: Setup, extracted: Mapping[str, list[Any]]) -> Iterator[Figure]:
    for ms, decodes, context in extracted["decodes"]:
        work = StepWork(decodes, context)
        yield Figure(setup, f"{decodes} decodes", ms, lambda curve, work=work: curve.step_ms(work))
    for ms, decodes, context, chunks in extracted["prompts"]:

        def timing(curve: StepCurve, beside=StepWork(decodes, context), chunks=chunks) -> float:  # noqa: B008
            pipeline = StepPipeline(curve)
            ends_s, _ = pipeline.launch(beside, 0)  # in flight as the prompt is admitted
            for index, chunk in enumerate(chunks):
                ends_s, _ = pipeline.launch(beside.with_prompt(sum(chunks[:index]), chunk), 0)
            return 1000 * ends_s

        yield Figure(setup, f"prompt of {sum(chunks)}", ms, timing)
