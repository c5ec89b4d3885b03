"""A trial's client-side latencies, token counts and goodput, from the load generator's calls."""

from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from engine_bridge.step.hashes import token_hash
from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.display import NO_USER
from engine_bridge.telemetry.metrics import metrics_of
from engine_bridge.telemetry.window import Coverage, Latency, Metrics, Wait, Window
from recipes.load.schema.cells import FLOOD, Cell, InjectCell, RateCell, Slo
from recipes.load.workloads.calls import Call
from recipes.results.runs import TENANT_METRICS

Samples = NDArray[np.float64]
_TENANTS_KEPT = 8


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


def gaps_ms(call: Call, between: tuple[float, float] | None = None) -> Samples:
    times = np.asarray(call.chunk_times)
    gaps: Samples = (times[1:] - times[:-1]) * 1000
    if between is None:
        return gaps
    return gaps[(times[1:] > between[0]) & (times[:-1] < between[1])]


def longest_gap_ms(call: Call) -> float | None:
    return float(gaps_ms(call).max()) if len(call.chunk_times) > 1 else None


def _samples(values: Iterable[float | None]) -> Samples:
    return np.array([value for value in values if value is not None], float)


def injection_times(calls: Sequence[Call]) -> tuple[float, float] | None:
    """From the first injection to the last one's first token, or to its end if it got none."""
    injected = [call for call in calls if call.role == "injected"]
    if not injected:
        return None
    last = injected[-1]
    return injected[0].due, last.chunk_times[0] if last.chunk_times else last.ended or last.due


def window_of(cell: Cell, calls: Sequence[Call]) -> Window:
    """The client-side samples of a trial. A stream that the load generator itself cancelled counts
    only towards ITL and TPOT."""
    duration = max(call.ended or 0.0 for call in calls)
    window = Window(covered=(Coverage(0.0, duration),), exact=True)
    window.outcomes = dict(Counter(str(call.ending) for call in calls))
    answered = [call for call in calls if call.chunk_times and call.ending != "cancelled"]
    if isinstance(cell, InjectCell) and cell.window == "injection":
        between = injection_times(calls)
        gaps = [gaps_ms(call, between) for call in calls if call.role == "background"]
    else:
        gaps = [gaps_ms(call) for call in calls]
    counted = all(call.counted for call in calls if call.served)
    finished: dict[Latency, Samples] = {
        "ttft": _samples(map(ttft_ms, answered)),
        "injected_ttft": _samples(ttft_ms(call) for call in answered if call.role == "injected"),
        "tpot": _samples(map(tpot_ms, calls if counted else ())),
        "itl": np.concatenate([_samples([]), *gaps]),
        "e2e": _samples(e2e_ms(call) for call in answered if call.ending == "completed"),
        "send_delay": _samples(None if c.sent is None else (c.sent - c.due) * 1000 for c in calls),
    }
    if floods := isinstance(cell, RateCell) and cell.flood:
        finished["others_ttft"] = _samples(ttft_ms(c) for c in answered if c.spec.user != FLOOD)
    for latency, samples in finished.items():
        window.latencies[latency].extend(samples)
    for call in calls:
        if not call.served:
            _add_cut_short(window, call)
            if floods and call.spec.user != FLOOD and not call.chunk_times:
                waited_ms = ((call.ended or call.due) - call.due) * 1000
                window.add_wait(Wait("others_ttft", waited_ms, False))
    window.reported = _tokens(calls) | _goodput(cell, calls, duration) | _load(cell, calls)
    return window


def by_tenant(cell: Cell, calls: Sequence[Call]) -> dict[str, Metrics]:
    """A few metrics for each of the busiest tenants, where there are several."""
    counts = Counter(call.spec.user for call in calls)
    found = {}
    for user, _ in counts.most_common(_TENANTS_KEPT) if len(counts) > 1 else ():
        metrics = metrics_of(window_of(cell, [call for call in calls if call.spec.user == user]))
        found[user or NO_USER] = {name: metrics.get(name) for name in TENANT_METRICS}
    return found


def _add_cut_short(window: Window, call: Call) -> None:
    ended = call.ended or call.due
    waits: list[Latency] = ["e2e"]
    if call.chunk_times:
        window.add_wait(Wait("itl", (ended - call.chunk_times[-1]) * 1000, False))
    else:
        waits += ["ttft", "injected_ttft"] if call.role == "injected" else ["ttft"]
    for latency in waits:
        window.add_wait(Wait(latency, (ended - call.due) * 1000, False))


def _tokens(calls: Sequence[Call]) -> Metrics:
    """Token totals of the served requests. A lost request reports no usage, so it is left out."""
    served = [call for call in calls if call.served and call.output_tokens]
    written = _total(map(output_tokens, served))
    streamed = written and written - sum(call.unstreamed_tokens for call in served)
    return {
        "prompt_tokens": _total(map(prompt_tokens, served)),
        "output_tokens": written,
        "asked_prompt_tokens": _total(call.spec.prompt_tokens for call in served),
        "asked_output_tokens": _total(map(_asked_output, served)),
        "tokens_per_chunk": ratio(streamed, sum(len(call.chunk_times) for call in served)),
    }


def _goodput(cell: Cell, calls: Sequence[Call], duration: float) -> Metrics:
    completed = [call for call in calls if call.ending == "completed"]
    if not cell.slo or (cell.slo.tpot_ms is not None and not all(c.counted for c in completed)):
        return {}
    good = sum(meets_slo(call, cell.slo) for call in completed)
    asked = sum(call.ending != "cancelled" for call in calls)
    return {"goodput_per_s": ratio(good, duration), "goodput_share": ratio(good, asked)}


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


def _load(cell: Cell, calls: Sequence[Call]) -> Metrics:
    sent = [(call.sent, call) for call in calls if call.sent is not None]
    timed = scheduled(cell, calls)
    # An ending sorts before a send at the same moment.
    changes = sorted([(at, 1) for at, _ in sent] + [(call.ended or at, -1) for at, call in sent])
    return {
        "asked_qps": _rate(_samples(call.due for call in timed)),
        "achieved_qps": _rate(_samples(call.sent for call in timed)),
        "peak_concurrency": int(np.cumsum([change for _, change in changes]).max(initial=0)),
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
