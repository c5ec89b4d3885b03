"""Events to table rows and back."""

import sqlite3
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import astuple

from engine_bridge.protocol.boot import AnyEvent
from engine_bridge.protocol.events import STEP_PLACEHOLDERS, PolicyEvent, RequestEvent, StepEvent
from engine_bridge.protocol.samples import Sample
from engine_bridge.telemetry.launches import Launches
from storage.db.database import batches, insert_batch

E = TypeVar("E", bound=msgspec.Struct)

# Inserted as a literal 0 when a whole batch is 0. Each combination is one more statement.
_OFTEN_ZERO = {"launch_ms", "draft_reqs", "draft_tokens", "accepted_tokens", "recomputed_tokens"}
_encode_lines = msgspec.json.Encoder().encode_lines

# sqlite3 looks long for a missing adapter, which would be a sixth of the time to store a step.
sqlite3.register_adapter(bool, int)
sqlite3.register_adapter(type(None), {None: None}.get)


def _as_json(values: Sequence[object]) -> list[str]:
    return _encode_lines(values).decode().split("\n")[:-1]


class EventTable(Generic[E]):
    """A table with `boot`, and a column named for each field of a struct. Lists and objects are
    stored as JSON."""

    def __init__(self, name: str, struct: type[E]) -> None:
        self.name = name
        self.struct = struct
        self.fields = struct.__struct_fields__
        self.columns = ", ".join(f'"{field}"' for field in self.fields)
        types = {field.name: field.type for field in msgspec.structs.fields(struct)}
        self._plain_types = {name: getattr(t, "__origin__", t) for name, t in types.items()}
        self._decoders = {
            name: msgspec.json.Decoder(types[name]).decode
            for name, plain in self._plain_types.items()
            if plain in (list, dict)
        }

    def insert(
        self,
        connection: sqlite3.Connection,
        boot: int,
        events: Sequence[E],
        missing: Collection[str] = (),
        **more: Sequence[object],
    ) -> None:
        """The `missing` fields are stored as NULL. `more` gives other columns' values."""
        for part in batches(len(events)):  # a batch's values stay in the CPU's cache
            batch = events[part]
            columns = {name: values[part] for name, values in more.items()}
            columns["boot"] = [boot] * len(batch)
            zeros = []
            by_field = zip(*map(astuple, batch), strict=True)
            for name, values in zip(self.fields, by_field, strict=True):
                # Binding takes most of the time, so a column of NULLs is left to its default.
                if name in missing or (values[0] is None and values.count(None) == len(values)):
                    continue
                if name in _OFTEN_ZERO and values.count(0) == len(values):
                    zeros.append(name)
                else:
                    columns[name] = _as_json(values) if name in self._decoders else values
            insert_batch(connection, self.name, columns, tuple(zeros))

    def events(self, rows: Iterable[tuple[Any, ...]], missing: Collection[str] = ()) -> list[E]:
        flags = self.fields_of_type(bool)
        decoders = [(name, read) for name, read in self._decoders.items() if name not in missing]
        events = []
        for row in rows:
            values = dict(zip(self.fields, row, strict=True))
            for name, read in decoders:
                values[name] = read(values[name])
            for name in flags:
                values[name] = bool(values[name])
            for name in missing:
                values[name] = STEP_PLACEHOLDERS[name]
            events.append(self.struct(**values))
        return events

    def fields_of_type(self, *types: type) -> list[str]:
        return [name for name, plain in self._plain_types.items() if plain in types]


STEPS = EventTable("step_events", StepEvent)
REQUESTS = EventTable("request_events", RequestEvent)
POLICIES = EventTable("policy_events", PolicyEvent)
SAMPLES = EventTable("sample_events", Sample)
EVENT_TABLES: tuple[EventTable[Any], ...] = (STEPS, REQUESTS, POLICIES, SAMPLES)

_REPLICA_SEARCH_EVENTS = 10_000
_RELEARNED_STEPS = 500  # reread to rebuild launch state when a writer joins mid-boot


def insert_events(
    connection: sqlite3.Connection,
    boot: int,
    events: Sequence[AnyEvent],
    missing: Collection[str],
    replicas: dict[int, Launches],
) -> int:
    """Store events that the file does not hold yet. Returns the first seq whose row changed.

    `replicas` is what the call for the events just before these left, or else empty.
    """
    steps = [event for event in events if type(event) is StepEvent]
    first = events[0].seq
    for replica in {step.replica for step in steps} - replicas.keys():
        replicas[replica] = Launches()
        for step in steps_before(connection, boot, replica, first, missing, _RELEARNED_STEPS):
            replicas[replica].book(step)
    gaps, earlier = [], []
    for step in steps:
        launches = replicas[step.replica]
        if (held_up := launches.book(step)) and held_up.seq < first:
            earlier.append(held_up)
        gaps.append(launches.gap_ms)
    store_bookings(connection, boot, earlier)
    STEPS.insert(connection, boot, steps, missing, gap_ms=gaps)
    others = [event for event in events if type(event) is not StepEvent]
    for table in EVENT_TABLES[1:]:
        table.insert(connection, boot, [event for event in others if type(event) is table.struct])
    return min((step.seq for step in earlier), default=first)


def store_bookings(connection: sqlite3.Connection, boot: int, steps: Iterable[StepEvent]) -> None:
    connection.executemany(
        "UPDATE step_events SET launch_ms = ?, lent_ms = ? WHERE boot = ? AND seq = ?",
        [(step.launch_ms, step.lent_ms, boot, step.seq) for step in steps],
    )


def steps_before(
    connection: sqlite3.Connection,
    boot: int,
    replica: int,
    seq: int,
    missing: Collection[str],
    count: int = 1,
) -> list[StepEvent]:
    """The replica's last stored steps before that event, in order, unless they lie far back."""
    rows = connection.execute(
        f"SELECT {STEPS.columns} FROM step_events WHERE boot = ? AND replica = ?"
        " AND seq BETWEEN ? AND ? ORDER BY seq DESC LIMIT ?",
        (boot, replica, seq - _REPLICA_SEARCH_EVENTS, seq - 1, count),
    )
    return STEPS.events(rows, missing)[::-1]


def step_after(
    connection: sqlite3.Connection, boot: int, replica: int, seq: int, missing: Collection[str]
) -> StepEvent | None:
    """The replica's next stored step after that event, unless it lies very far on."""
    rows = connection.execute(
        f"SELECT {STEPS.columns} FROM step_events WHERE boot = ? AND replica = ?"
        " AND seq BETWEEN ? AND ? ORDER BY seq LIMIT 1",
        (boot, replica, seq + 1, seq + _REPLICA_SEARCH_EVENTS),
    )
    return next(iter(STEPS.events(rows, missing)), None)
