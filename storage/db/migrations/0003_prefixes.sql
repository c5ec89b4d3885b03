-- engine_bridge/telemetry/prefix_records.py has the format of `prefix`.
ALTER TABLE request_events ADD COLUMN reusable_tokens INTEGER;
ALTER TABLE request_events ADD COLUMN prefix BLOB;
