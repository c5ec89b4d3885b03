-- `Boot.server`, under which the boot was first stored. These formats knew no pods.
ALTER TABLE boot_records ADD COLUMN server VARCHAR NOT NULL DEFAULT '';
UPDATE boot_records SET server = replace(substr(url, instr(url, '://') + 3), '?', '/') || '/'
WHERE url NOT NULL;
UPDATE boot_records SET server = substr(server, 1, instr(server, '/') - 1) WHERE url NOT NULL;
UPDATE boot_records SET server = server || iif(url LIKE 'https:%', ':443', ':80')
WHERE url NOT NULL AND (server NOT LIKE '%:%' OR server LIKE '%]');
UPDATE boot_records SET server = coalesce(json_extract(description, '$.server'), 'stepdeck')
WHERE url IS NULL;

-- What a recorder last knew of each server of its fleet, even of one that never answered.
CREATE TABLE server_records (
    run_id INTEGER NOT NULL REFERENCES run_records (run_id) ON DELETE CASCADE,
    server VARCHAR NOT NULL,
    url VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    problem VARCHAR,
    first_seen_unix FLOAT NOT NULL,
    last_seen_unix FLOAT NOT NULL,
    PRIMARY KEY (run_id, server)
) WITHOUT ROWID;
