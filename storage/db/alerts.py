"""Stores alerts, merging the duplicates that several recorders of one boot raise."""

from storage.db.database import Database, insert_many, to_json
from storage.db.records import Alert

_FROM_BOOT = ("server", "boot_id", "unix_time")
_COLUMNS = tuple(name for name in Alert.__struct_fields__ if name not in _FROM_BOOT)
_LOCK_WAIT_S = 0.2
_SAME_S = 2.0  # two recorders' alerts of one title are the same if no more than this lies between


def store_alert(database: Database, alert: Alert) -> bool:
    """Store the alert, or bring its row up to date. False if its boot is not stored yet."""
    with database.write(_LOCK_WAIT_S) as connection:
        boot = database.value("SELECT boot FROM boot_records WHERE boot_id = ?", alert.boot_id)
        if boot is None:
            return False
        same = "boot = ?1 AND title = ?2 AND seen_at >= ?3 AND started_at <= ?4"
        place = boot, alert.title, alert.started_at - _SAME_S, alert.seen_at + _SAME_S
        own = {name: getattr(alert, name) for name in _COLUMNS} | {"remedy": to_json(alert.remedy)}
        rows = database.rows(
            f"SELECT alert_id, {', '.join(_COLUMNS)} FROM alert_records WHERE {same}", *place
        )
        versions = [own, *(dict(zip(_COLUMNS, row[1:], strict=True)) for row in rows)]
        merged = max(versions, key=lambda each: each["seen_at"]) | {
            name: min(each[name] for each in versions) for name in ("started_at", "first_seq")
        }
        connection.execute(f"DELETE FROM alert_records WHERE {same}", place)
        alert_id = min((row[0] for row in rows), default=None)
        columns = ("alert_id", "boot", *_COLUMNS)
        insert_many(connection, "alert_records", columns, [(alert_id, boot, *merged.values())])
        return True
