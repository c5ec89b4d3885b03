"""Runs and trials, to and from the history."""

from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import read_json
from recipes.analysis import client
from recipes.analysis.recorded import recorded_result
from recipes.analysis.result import build_result
from recipes.results.runs import FORMAT_VERSION, RunResult, Trial
from recipes.runner.testbed import TrialRecording
from recipes.schema import Recipe
from recipes.workloads.calls import Call
from storage.db import records
from storage.history import History
from storage.inspect.summary import summarize

MAX_RESULT_BYTES = 2**30

_COLUMNS = [
    name for name in Trial.__struct_fields__ if name in records.StoredTrial.__struct_fields__
]


class RunContext(msgspec.Struct, kw_only=True):
    """What a run keeps, beside its recipe, in order to be resumed and reported."""

    repeats: int = 1
    url: str | None = None
    simulate: str | None = None
    cost: dict[str, Any] | None = None
    engine: dict[str, Any] = {}
    flags: dict[str, Any] = {}
    found: dict[str, dict[str, Any] | None] = {}  # the policy, by arm
    earlier: list[Trial] = []  # those of --baseline
    notes: list[str] = []


def store_trial(history: History, run_id: int, trial: Trial, played: TrialRecording) -> None:
    ranges, after = [], played.after
    if played.boot:
        # Events are stored in unbroken stretches, and what lies between them becomes a gap.
        for _, pairs in groupby(enumerate(played.seen.events), lambda p: p[1].seq - p[0]):
            events = [event for _, event in pairs]
            history.events.store(run_id, played.boot, events, after)
            after = events[-1].seq
        ranges = [records.Range(played.boot.boot_id, played.after + 1, after)]
        if played.seen.restarted and after > played.after:
            history.events.mark_cut(run_id, played.boot.boot_id)
    detail = msgspec.to_builtins(trial)
    row = records.StoredTrial(**{n: detail.pop(n) for n in _COLUMNS}, detail=detail, ranges=ranges)
    history.trials.add(run_id, row, (_request(c, played.seen.tag) for c in played.seen.calls))


def stored_trials(history: History, run_id: int) -> list[Trial]:
    return [
        msgspec.convert(row.detail | {name: getattr(row, name) for name in _COLUMNS}, Trial)
        for row in history.trials.of(run_id)
    ]


def result_of(run: records.Run, trials: list[Trial]) -> RunResult:
    context = msgspec.convert(run.context, RunContext)
    result = build_result(
        Recipe.parse(run.recipe, f"run {run.run_id}"),
        trials,
        run_id=run.run_id,
        simulated=run.simulated,
        earlier=context.earlier,
        complete=run.state == "finished",
    )
    result.status, result.model, result.device = run.state, run.model, run.device
    result.notes[:0] = context.notes
    if run.state in ("interrupted", "failed"):
        result.notes.append(
            f"{run.state} after {len(trials)} trials ({run.note}); finish it with "
            f"`stepdeck run --resume {run.run_id}`"
        )
    return result


def load_result(history: History, run: int | str) -> RunResult:
    found = history.runs.get(run)
    if found.kind == "recipe":
        return result_of(found, stored_trials(history, found.run_id))
    return recorded_result(history, found, summarize(history, found.run_id))


def read_result(path: Path) -> RunResult:
    """A file that `run --json` or `show --json` wrote."""
    try:
        result = msgspec.convert(read_json(path, MAX_RESULT_BYTES), RunResult)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is not a result of `stepdeck run --json`: {error}") from None
    if result.format_version > FORMAT_VERSION:
        raise BadInput(f"{path} has format {result.format_version}; upgrade stepdeck to read it")
    return result


def _request(call: Call, tag: str) -> records.ClientRequest:
    answered = bool(call.chunk_times)
    return records.ClientRequest(
        client_id=tag + call.name,
        role=call.role,
        due_s=call.due,
        send_delay_ms=None if call.sent is None else (call.sent - call.due) * 1000,
        ttft_ms=client.ttft_ms(call) if answered else None,
        tpot_ms=client.tpot_ms(call),
        itl_max_ms=client.longest_gap_ms(call),
        e2e_ms=client.e2e_ms(call) if call.ending == "completed" else None,
        prompt_tokens=client.prompt_tokens(call),
        output_tokens=call.output_tokens,
        max_tokens=call.ask.max_tokens,
        outcome=str(call.ending),
        error=call.error,
        output_hash=client.call_hash(call) if answered else None,
    )
