"""A finished trial as the history stores it, with its events and its requests."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import msgspec

from engine_bridge.protocol.boot import AnyEvent, Boot
from engine_bridge.support.hash_key import HashKey
from recipes.judge import client
from recipes.judge.observation import Observation
from recipes.load.workloads.calls import Call
from recipes.results.notes import to_plain
from recipes.results.runs import Trial
from recipes.stored import TRIAL_COLUMNS
from storage.db.records import ClientRequest, Range, StoredTrial
from storage.history import History


@dataclass
class TrialRecord:
    """All that is stored of a trial. It may come from another process."""

    trial: Trial
    requests: list[ClientRequest]
    events: list[AnyEvent]
    boot: Boot | None
    after_seq: int
    restarted: bool

    @classmethod
    def of(cls, trial: Trial, observed: Observation) -> Self:
        key = HashKey()
        key.key_events(observed.events)  # a simulated engine has no API server to do it
        requests = [_request(call, observed.tag, key) for call in observed.calls]
        return cls(
            trial, requests, observed.events, observed.boot, observed.after_seq, observed.restarted
        )

    def __getstate__(self) -> dict[str, Any]:
        """MessagePack takes events several times as fast as pickle does."""
        return vars(self) | {"events": msgspec.msgpack.encode(self.events)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, events=msgspec.msgpack.decode(state["events"], type=list[AnyEvent])
        )


def stored_trial(trial: Trial, ranges: list[Range]) -> StoredTrial:
    detail = to_plain(trial)
    return StoredTrial(**{n: detail.pop(n) for n in TRIAL_COLUMNS}, detail=detail, ranges=ranges)


def store_events(history: History, run_id: int, record: TrialRecord) -> list[Range]:
    """Store a trial's events. Each unbroken sequence goes separately, so that gaps are recorded."""
    if (boot := record.boot) is None:
        return []
    last_seq = record.after_seq
    for _, pairs in groupby(enumerate(record.events), lambda pair: pair[1].seq - pair[0]):
        events = [event for _, event in pairs]
        history.events.store(run_id, boot, events, last_seq)
        last_seq = events[-1].seq
    if record.restarted and record.events:
        history.events.mark_cut(run_id, boot.boot_id)
    return [Range(boot.boot_id, record.after_seq + 1, last_seq)]


def _request(call: Call, tag: str, key: HashKey) -> ClientRequest:
    answered = bool(call.chunk_times)
    return ClientRequest(
        client_id=tag + call.name,
        role=call.role,
        due_s=call.due,
        send_delay_ms=None if call.sent is None else (call.sent - call.due) * 1000,
        ttft_ms=client.ttft_ms(call) if answered else None,
        tpot_ms=client.tpot_ms(call),
        itl_max_ms=client.longest_gap_ms(call),
        e2e_ms=client.e2e_ms(call) if call.ending == "completed" else None,
        prompt_tokens=client.prompt_tokens(call),
        output_tokens=client.output_tokens(call),
        max_tokens=call.spec.max_tokens,
        outcome=str(call.ending),
        error=call.error,
        output_hash=key.keyed(client.call_hash(call)) if answered else None,
    )
