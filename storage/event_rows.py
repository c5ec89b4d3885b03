"""Events to table rows and back."""

from collections.abc import Collection, Iterable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import astuple

from engine_bridge.protocol.events import PolicyEvent, RequestEvent, StepEvent
from engine_bridge.protocol.samples import Sample

E = TypeVar("E", bound=msgspec.Struct)

_encode = msgspec.json.Encoder().encode


class EventTable(Generic[E]):
    """A table whose columns are `boot` and then a struct's fields, lists and objects as JSON."""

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

    def rows(self, boot: int, events: Iterable[E], missing: Collection[str] = ()) -> list[Any]:
        nested = [self.fields.index(name) + 1 for name in self._decoders]
        rows = []
        for event in events:
            row = [boot, *astuple(event)]
            for index in nested:
                row[index] = _encode(row[index]).decode()
            for name in missing:
                row[self.fields.index(name) + 1] = None
            rows.append(row)
        return rows

    def events(self, rows: Iterable[tuple[Any, ...]], missing: Collection[str] = ()) -> list[E]:
        flags = [name for name, plain in self._plain_types.items() if plain is bool]
        decoders = [(name, read) for name, read in self._decoders.items() if name not in missing]
        events = []
        for row in rows:
            values = dict(zip(self.fields, row, strict=True))
            for name, read in decoders:
                values[name] = read(values[name])
            for name in flags:
                values[name] = bool(values[name])
            for name in missing:
                values[name] = self._plain_types[name]()
            events.append(self.struct(**values))
        return events


STEPS = EventTable("step_events", StepEvent)
REQUESTS = EventTable("request_events", RequestEvent)
POLICIES = EventTable("policy_events", PolicyEvent)
SAMPLES = EventTable("sample_events", Sample)
EVENT_TABLES: tuple[EventTable[Any], ...] = (STEPS, REQUESTS, POLICIES, SAMPLES)
