"""A view's rows as Parquet, a row group at a time.

SQLite gives a view's columns no types. So each has its type by its name, and the files of all runs
share one schema, even where a column is empty.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any, BinaryIO, get_args

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import fields

from storage.db.event_rows import EVENT_TABLES
from storage.db.records import Alert, ClientRequest, EventGap, Run, StoredTrial

_GROUP_ROWS = 2**14
_STRUCTS: tuple[Any, ...] = (
    *(t.struct for t in EVENT_TABLES),
    Alert,
    ClientRequest,
    EventGap,
    Run,
    StoredTrial,
)
_FIELD_TYPES = {
    each.name: {each.type, *get_args(each.type)} for struct in _STRUCTS for each in fields(struct)
}
# The columns that are no struct's field. Any other is a float.
_INTEGERS = {"alert_id", "boots", "events", "replicas", "retractions"}
_TEXTS = {
    *("booted", "ended", "engine", "finish_reason", "first_seen", "last_seen", "problem"),
    *("started", "step_class", "version"),
}


def write_parquet(
    file: BinaryIO, columns: Sequence[str], rows: Iterable[Sequence[Any]], truths: Collection[str]
) -> None:
    """Lists and objects are JSON text. The `truths` columns, 0 or 1 in SQL, are booleans."""
    stored = [pa.int64() if name in truths else _type_of(name) for name in columns]
    schema = pa.schema(
        (name, pa.bool_() if name in truths else kind)
        for name, kind in zip(columns, stored, strict=True)
    )
    rows = iter(rows)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(islice(rows, _GROUP_ROWS)):
            arrays = list(map(pa.array, zip(*group, strict=True), stored))
            writer.write_batch(pa.record_batch(arrays, names=columns).cast(schema))


def _type_of(column: str) -> pa.DataType:
    known = _FIELD_TYPES.get(column)
    if column in _INTEGERS or (known and known <= {bool, int, int | None, type(None)}):
        return pa.int64()
    if column in _TEXTS or (known and float not in known):
        return pa.string()
    return pa.float64()
