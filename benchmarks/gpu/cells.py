"""Each measurement is a table: a list of rows."""

import time
from statistics import median

from benchmarks.gpu.limits import Limits, decode_bytes
from benchmarks.gpu.rig import GREEDY, Rig, Trial
from engine_bridge.protocol.events import StepEvent
from engine_bridge.step.request import Sampling

Row = dict[str, str | int | float]

_DECODE_STEPS = 64
_NUCLEUS = Sampling(temperature=0.8, top_p=0.95)


def _decoding(trial: Trial, streams: int, context: int, sampling: Sampling = GREEDY) -> list[str]:
    """Start streams that outlast any cell, and run until all are decoding."""
    requests = [trial.send(context, 2048, sampling) for _ in range(streams)]
    trial.run_until(requests, 8)
    return requests


def _rate(steps: list[StepEvent]) -> float:
    return sum(step.output_tokens for step in steps[1:]) / (steps[-1].time - steps[0].time)


def decode(rig: Rig, limits: Limits) -> list[Row]:
    cells = [(1, 512, GREEDY), (1, 4096, GREEDY), (8, 512, GREEDY), (32, 512, GREEDY)]
    cells += [(32, 512, _NUCLEUS), (32, 2048, GREEDY), (128, 512, GREEDY)]
    rows: list[Row] = []
    for streams, context, sampling in cells:
        steps = {}
        for overlap in (False, True):
            trial = rig.trial(max_num_seqs=streams, chunk=4096, overlap=overlap)
            last = _decoding(trial, streams, context, sampling)[-1:]
            steps[overlap] = trial.run_until(last, 8 + _DECODE_STEPS)
        held = round(median(step.decode_context_tokens for step in steps[True]) / streams)
        best = streams * limits.bytes_per_s / decode_bytes(rig.shape, streams, held)
        rows.append(
            {
                "streams": streams,
                "prompt": context,
                "sampling": "top-p" if sampling.temperature else "greedy",
                "device ms": median(step.execute_ms for step in steps[True]),
                "tok/s, overlap off": _rate(steps[False]),
                "tok/s, on": _rate(steps[True]),
                "% of limit, off": 100 * _rate(steps[False]) / best,
                "% of limit, on": 100 * _rate(steps[True]) / best,
            }
        )
    return rows


def _first_token(trial: Trial, prompt_tokens: int) -> tuple[float, list[StepEvent]]:
    request = trial.send(prompt_tokens, 1)
    began = time.perf_counter()
    steps = trial.run_until([request], 1)
    return time.perf_counter() - began, steps


def _longest(rig: Rig, prompt_tokens: int) -> int:
    return min(prompt_tokens, rig.plan.max_model_len - 1)


def prefill(rig: Rig) -> list[Row]:
    rows: list[Row] = []
    for asked, chunk in [(512, 1024), (4096, 512), (4096, 1024), (4096, 4096), (16384, 4096)]:
        prompt = _longest(rig, asked)
        trial = rig.trial(chunk=chunk, overlap=True)
        seconds = median(_first_token(trial, prompt)[0] for _ in range(3))
        rows.append(
            {"prompt": prompt, "chunk": chunk, "TTFT ms": 1000 * seconds, "tok/s": prompt / seconds}
        )
    return rows


def compute_share(rig: Rig) -> list[Row]:
    """A prompt of 32 chunks beside 4 decodes. The share is of device time in contended steps."""
    rows: list[Row] = []
    for share in (0.2, 0.4, 0.8):
        row: Row = {"asked": share}
        for overlap in (False, True):
            prompt = _longest(rig, 16384)
            trial = rig.trial(prefill_compute_share=share, chunk=prompt // 32, overlap=overlap)
            _decoding(trial, 4, 512)
            steps = [step for step in _first_token(trial, prompt)[1] if step.contended]
            prefilling = sum(step.execute_ms for step in steps if step.prefill_tokens)
            realised = prefilling / sum(step.execute_ms for step in steps)
            row[f"realised, overlap {'on' if overlap else 'off'}"] = realised
        rows.append(row)
    return rows


def pacing(rig: Rig) -> list[Row]:
    """10 prompts of 4,096 tokens, one after another, beside 8 decodes."""
    rows: list[Row] = []
    for rule in ("off", "paced"):
        trial = rig.trial(decode_priority=rule)
        _decoding(trial, 8, 512)
        injections = [_first_token(trial, 4096) for _ in range(10)]
        stalls = [
            s.duration_ms for _, steps in injections for s in steps if s.step_class == "stall"
        ]
        rows.append(
            {
                "decode_priority": rule,
                "stall steps": len(stalls),
                "median ms": median(stalls),
                "longest ms": max(stalls),
                "total ms": sum(stalls),
                "TTFT ms": 1000 * median(seconds for seconds, _ in injections),
            }
        )
    return rows


def batch_seconds(rig: Rig, streams: int, prompt_tokens: int, output_tokens: int) -> float:
    """From the arrival of a whole batch to its last token."""
    trial = rig.trial(max_num_seqs=streams, chunk=4096, overlap=True)
    requests = [trial.send(prompt_tokens, output_tokens) for _ in range(streams)]
    began = time.perf_counter()
    trial.run_until(requests, output_tokens)
    return time.perf_counter() - began
