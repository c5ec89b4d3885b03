"""Metrics from what the clients saw."""

from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np

from engine_bridge.step.hashes import token_hash
from engine_bridge.support.arithmetic import ratio
from engine_bridge.telemetry.percentiles import percentile
from engine_bridge.telemetry.steps import Metrics
from recipes.analysis.quantiles import Samples, distributions, percentiles
from recipes.results.metrics import ENDINGS, LATENCIES, PERCENTILES
from recipes.results.runs import Distribution
from recipes.schema.cells import Cell, InjectCell, Slo
from recipes.workloads.calls import Call

Window = tuple[float, float]


def ttft_ms(call: Call) -> float:
    return (call.chunk_times[0] - call.due) * 1000


def tpot_ms(call: Call) -> float | None:
    times, streamed = call.chunk_times, call.output_tokens - call.unstreamed_tokens
    if len(times) < 2 or streamed < 2 or not call.counted:
        return None
    return ((call.last_token or times[-1]) - times[0]) * 1000 / (streamed - 1)


def e2e_ms(call: Call) -> float:
    return ((call.last_token or call.chunk_times[-1]) - call.due) * 1000


def output_tokens(call: Call) -> int | None:
    return call.output_tokens if call.counted else None


def gaps_ms(call: Call, window: Window | None = None) -> Samples:
    times = np.asarray(call.chunk_times)
    gaps: Samples = (times[1:] - times[:-1]) * 1000
    if window is None:
        return gaps
    return gaps[(times[1:] > window[0]) & (times[:-1] < window[1])]


def longest_gap_ms(call: Call) -> float | None:
    return float(gaps_ms(call).max()) if len(call.chunk_times) > 1 else None


def _samples(values: Iterable[float | None]) -> Samples:
    return np.array([value for value in values if value is not None], float)


def injection_window(calls: Sequence[Call]) -> Window | None:
    """From the first injection to the last one's first token, or to its end if it got none."""
    injected = [call for call in calls if call.role == "injected"]
    if not injected:
        return None
    last = injected[-1]
    return injected[0].due, last.chunk_times[0] if last.chunk_times else last.ended or last.due


def latencies(cell: Cell, calls: Sequence[Call]) -> dict[str, Distribution]:
    """The latency distributions. A cancelled stream counts towards ITL and TPOT only."""
    completed = [call for call in calls if call.ending == "completed"]
    streams = [call for call in calls if call.served]
    if isinstance(cell, InjectCell) and cell.window == "injection":
        window = injection_window(calls)
        gaps = [gaps_ms(call, window) for call in streams if call.role == "background"]
    else:
        gaps = [gaps_ms(call) for call in streams]
    found = {
        "ttft": _samples(map(ttft_ms, completed)),
        "tpot": _samples(map(tpot_ms, streams if all(call.counted for call in streams) else ())),
        "itl": np.concatenate([_samples([]), *gaps]),
        "e2e": _samples(map(e2e_ms, completed)),
    }
    return distributions({name: np.sort(samples) for name, samples in found.items()})


def client_metrics(cell: Cell, calls: Sequence[Call], found: dict[str, Distribution]) -> Metrics:
    endings = Counter[object](call.ending for call in calls)
    completed = [call for call in calls if call.ending == "completed"]
    served = [c for c in calls if c.served and c.output_tokens]
    duration = max(call.ended or 0.0 for call in calls)
    written = _total(map(output_tokens, served))
    injected = [ttft_ms(call) for call in completed if call.role == "injected"]
    good = None
    if cell.slo and (cell.slo.tpot_ms is None or all(call.counted for call in completed)):
        good = sum(meets_slo(call, cell.slo) for call in completed)
    metrics: Metrics = {
        "requests": len(calls),
        **{ending: endings[ending] for ending in ENDINGS},
        "prompt_tokens": _total(prompt_tokens(call) for call in served),
        "output_tokens": written,
        "asked_prompt_tokens": _total(call.spec.prompt_tokens for call in served),
        "asked_output_tokens": _total(_asked_output(call) for call in served),
        "duration_s": duration,
        "output_tokens_per_s": None if written is None else ratio(written, duration),
        "requests_per_s": ratio(len(completed), duration),
        "goodput_per_s": None if good is None else ratio(good, duration),
        "goodput_share": None if good is None else ratio(good, len(calls) - endings["cancelled"]),
    }
    for name in LATENCIES:
        metrics |= percentiles(name, found, PERCENTILES)
    metrics["injected_ttft_p50_ms"] = percentile(sorted(injected), 0.5) if injected else None
    chunks = sum(len(call.chunk_times) for call in served)
    streamed = written and written - sum(call.unstreamed_tokens for call in served)
    metrics["tokens_per_chunk"] = None if streamed is None else ratio(streamed, chunks)
    return metrics | _load_metrics(cell, calls)


def prompt_tokens(call: Call) -> int | None:
    return call.spec.prompt_tokens if call.prompt_tokens is None else call.prompt_tokens


def _asked_output(call: Call) -> int | None:
    return output_tokens(call) if call.ending == "cancelled" else call.spec.output_tokens


def _total(counts: Iterable[int | None]) -> int | None:
    """The sum, or None if any count is unknown."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def meets_slo(call: Call, slo: Slo) -> bool:
    ttft_limit = slo.ttft_ms
    if slo.ttft_ms_per_token:
        prompt_tokens = call.prompt_tokens or call.spec.prompt_tokens or 0
        ttft_limit = (ttft_limit or 0) + slo.ttft_ms_per_token * prompt_tokens
    return all(
        limit is None or value is None or value <= limit
        for value, limit in (
            (ttft_ms(call), ttft_limit),
            (tpot_ms(call), slo.tpot_ms),
            (slo.itl_ms and longest_gap_ms(call), slo.itl_ms),
            (e2e_ms(call), slo.e2e_ms),
        )
    )


def scheduled(cell: Cell, calls: Sequence[Call]) -> list[Call]:
    """The requests whose times were set in advance, if the cell has such."""
    if cell.kind in ("closed", "inject") or (cell.kind == "prompts" and not cell.qps):
        return []
    return [call for call in calls if call.turn == 0]


def _load_metrics(cell: Cell, calls: Sequence[Call]) -> Metrics:
    sent = [(call.sent, call) for call in calls if call.sent is not None]
    delays = sorted((at - call.due) * 1000 for at, call in sent)
    timed = scheduled(cell, calls)
    # An ending sorts before a send at the same moment.
    turns = sorted([(at, 1) for at, _ in sent] + [(call.ended or at, -1) for at, call in sent])
    return {
        "asked_qps": _rate(_samples(call.due for call in timed)),
        "achieved_qps": _rate(_samples(call.sent for call in timed)),
        "send_delay_p50_ms": percentile(delays, 0.5) if sent else None,
        "send_delay_max_ms": delays[-1] if sent else None,
        "peak_concurrency": int(np.cumsum([change for _, change in turns]).max(initial=0)),
    }


def _rate(times: Samples) -> float | None:
    return ratio(len(times) - 1, np.ptp(times)) if len(times) else None


def in_order(calls: Sequence[Call]) -> list[Call]:
    """The calls in an order that does not depend on timing."""
    return sorted(calls, key=lambda call: (call.role, call.conversation, call.turn))


def fixed_lengths(calls: Sequence[Call]) -> dict[str, int | None]:
    """The output length of each request that completed and was not left to stop by itself."""
    return {
        call.name: output_tokens(call)
        for call in in_order(calls)
        if call.ending == "completed" and call.spec.output_tokens is not None
    }


def call_hash(call: Call) -> str:
    return token_hash(call.tokens) if call.tokens else _text_hash("".join(call.text))


def output_hash(calls: Sequence[Call]) -> str | None:
    """A hash of the completed requests alone: how far a cancelled one got depends on timing."""
    parts = [f"{c.name}:{call_hash(c)}" for c in in_order(calls) if c.ending == "completed"]
    return _text_hash(" ".join(parts)) if parts else None


def _text_hash(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
