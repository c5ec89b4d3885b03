ALTER TABLE step_events ADD COLUMN decode_tokens INTEGER;
ALTER TABLE step_events ADD COLUMN draft_reqs INTEGER;
ALTER TABLE step_events ADD COLUMN draft_tokens INTEGER;
ALTER TABLE step_events ADD COLUMN accepted_tokens INTEGER;
ALTER TABLE step_events ADD COLUMN decode_wait_ms FLOAT;
ALTER TABLE step_events ADD COLUMN passed_id VARCHAR;
ALTER TABLE step_events ADD COLUMN mask_ms FLOAT;
ALTER TABLE step_events ADD COLUMN slowest_mask_id VARCHAR;
ALTER TABLE request_events ADD COLUMN user VARCHAR;
ALTER TABLE request_events ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE request_events ADD COLUMN open_ended BOOLEAN NOT NULL DEFAULT 0;

-- In format 1 each decode yielded one token. Only an imported log, which has no schedule_ms, may
-- have had drafts.
UPDATE step_events SET decode_tokens = decode_reqs,
    draft_reqs = iif(schedule_ms IS NULL, NULL, 0),
    draft_tokens = iif(schedule_ms IS NULL, NULL, 0),
    accepted_tokens = iif(schedule_ms IS NULL, NULL, 0);
UPDATE boot_records SET description = json_insert(description, '$.missing[#]', 'draft_reqs',
    '$.missing[#]', 'draft_tokens', '$.missing[#]', 'accepted_tokens')
WHERE json_array_length(description, '$.missing') > 0;

-- NULL until a recorder or a reader has worked it out.
ALTER TABLE step_blocks ADD COLUMN digest BLOB;

CREATE TABLE alert_records (
    alert_id INTEGER NOT NULL PRIMARY KEY,
    boot INTEGER NOT NULL REFERENCES boot_records (boot) ON DELETE CASCADE,
    kind VARCHAR NOT NULL,
    title VARCHAR NOT NULL,
    severity VARCHAR NOT NULL,
    evidence VARCHAR NOT NULL,
    cause VARCHAR NOT NULL,
    remedy VARCHAR NOT NULL,
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    started_at FLOAT NOT NULL,
    seen_at FLOAT NOT NULL,
    ended_at FLOAT,
    ended_by VARCHAR,
    metric VARCHAR,
    threshold FLOAT,
    worst FLOAT
);
CREATE INDEX alert_records_by_boot ON alert_records (boot, title, seen_at);

CREATE TABLE clock_jumps (
    boot INTEGER NOT NULL REFERENCES boot_records (boot) ON DELETE CASCADE,
    since FLOAT NOT NULL,
    origin FLOAT NOT NULL,
    PRIMARY KEY (boot, since)
) WITHOUT ROWID;
