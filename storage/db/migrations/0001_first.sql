CREATE TABLE boot_records (
    boot INTEGER NOT NULL,
    boot_id VARCHAR NOT NULL,
    started_unix FLOAT NOT NULL,
    url VARCHAR,
    description VARCHAR NOT NULL,
    PRIMARY KEY (boot),
    UNIQUE (boot_id)
);

CREATE TABLE run_records (
    run_id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    kind VARCHAR NOT NULL,
    name VARCHAR NOT NULL,
    label VARCHAR,
    state VARCHAR NOT NULL,
    note VARCHAR,
    verdict VARCHAR,
    started_unix FLOAT NOT NULL,
    ended_unix FLOAT,
    model VARCHAR,
    device VARCHAR,
    simulated BOOLEAN NOT NULL,
    url VARCHAR,
    seed INTEGER,
    recipe VARCHAR,
    policy VARCHAR,
    versions VARCHAR NOT NULL,
    context VARCHAR NOT NULL,
    turn INTEGER NOT NULL,
    active_unix FLOAT NOT NULL,
    result VARCHAR
);
CREATE INDEX ix_run_records_state ON run_records (state);
CREATE INDEX ix_run_records_turn ON run_records (turn);

CREATE TABLE trial_records (
    trial_id INTEGER NOT NULL,
    run_id INTEGER NOT NULL,
    cell VARCHAR NOT NULL,
    arm VARCHAR NOT NULL,
    repeat INTEGER NOT NULL,
    valid BOOLEAN NOT NULL,
    problems VARCHAR NOT NULL,
    output_hash VARCHAR,
    metrics VARCHAR NOT NULL,
    seed INTEGER,
    policy VARCHAR,
    detail VARCHAR NOT NULL,
    PRIMARY KEY (trial_id),
    UNIQUE (run_id, cell, arm, repeat),
    FOREIGN KEY(run_id) REFERENCES run_records (run_id) ON DELETE CASCADE
);

CREATE TABLE run_ranges (
    range_id INTEGER NOT NULL,
    run_id INTEGER NOT NULL,
    boot INTEGER NOT NULL,
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    cut BOOLEAN NOT NULL,
    PRIMARY KEY (range_id),
    FOREIGN KEY(run_id) REFERENCES run_records (run_id) ON DELETE CASCADE,
    FOREIGN KEY(boot) REFERENCES boot_records (boot)
);
CREATE INDEX ix_run_ranges_boot ON run_ranges (boot);
CREATE INDEX run_ranges_by_run ON run_ranges (run_id, boot, first_seq);

CREATE TABLE trial_ranges (
    range_id INTEGER NOT NULL,
    trial_id INTEGER NOT NULL,
    run_id INTEGER NOT NULL,
    boot INTEGER NOT NULL,
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    PRIMARY KEY (range_id),
    FOREIGN KEY(trial_id) REFERENCES trial_records (trial_id) ON DELETE CASCADE,
    FOREIGN KEY(boot) REFERENCES boot_records (boot)
);
CREATE INDEX ix_trial_ranges_trial_id ON trial_ranges (trial_id);
CREATE INDEX trial_ranges_by_run ON trial_ranges (run_id, boot, first_seq);

CREATE TABLE stored_ranges (
    boot INTEGER NOT NULL,
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    PRIMARY KEY (boot, first_seq)
)
 WITHOUT ROWID;

CREATE TABLE client_requests (
    trial_id INTEGER NOT NULL,
    client_id VARCHAR NOT NULL,
    role VARCHAR,
    due_s FLOAT NOT NULL,
    send_delay_ms FLOAT,
    ttft_ms FLOAT,
    tpot_ms FLOAT,
    itl_max_ms FLOAT,
    e2e_ms FLOAT,
    prompt_tokens INTEGER,
    output_tokens INTEGER,
    max_tokens INTEGER,
    outcome VARCHAR NOT NULL,
    error VARCHAR,
    prompt_hash VARCHAR,
    output_hash VARCHAR,
    PRIMARY KEY (trial_id, client_id),
    FOREIGN KEY(trial_id) REFERENCES trial_records (trial_id) ON DELETE CASCADE
)
 WITHOUT ROWID;

CREATE TABLE step_events (
    boot INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    time FLOAT NOT NULL,
    step INTEGER NOT NULL,
    replica INTEGER NOT NULL,
    started_at FLOAT NOT NULL,
    duration_ms FLOAT NOT NULL,
    schedule_ms FLOAT,
    execute_ms FLOAT,
    decode_reqs INTEGER NOT NULL,
    decode_context_tokens INTEGER,
    prefill_reqs INTEGER NOT NULL,
    prefill_tokens INTEGER NOT NULL,
    output_tokens INTEGER,
    cached_tokens INTEGER,
    recomputed_tokens INTEGER,
    waiting INTEGER,
    running INTEGER,
    kv_used_blocks INTEGER,
    kv_group_blocks VARCHAR,
    retracted INTEGER,
    contended BOOLEAN,
    prefill_budget INTEGER,
    reason VARCHAR,
    policy_version INTEGER,
    prefills VARCHAR,
    target_share FLOAT,
    memory_bytes INTEGER,
    gap_ms FLOAT,
    PRIMARY KEY (boot, seq)
)
 WITHOUT ROWID;

CREATE TABLE request_events (
    boot INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    time FLOAT NOT NULL,
    phase VARCHAR NOT NULL,
    request_id VARCHAR NOT NULL,
    client_id VARCHAR,
    replica INTEGER NOT NULL,
    step INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    max_tokens INTEGER NOT NULL,
    outcome VARCHAR,
    error VARCHAR,
    prompt_hash VARCHAR,
    output_hash VARCHAR,
    PRIMARY KEY (boot, seq)
)
 WITHOUT ROWID;
CREATE INDEX request_events_by_client ON request_events (client_id, boot) WHERE client_id NOT NULL;
CREATE INDEX request_events_by_request ON request_events (request_id, boot, phase, time);

CREATE TABLE policy_events (
    boot INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    time FLOAT NOT NULL,
    "before" VARCHAR NOT NULL,
    "after" VARCHAR NOT NULL,
    policy_version INTEGER NOT NULL,
    PRIMARY KEY (boot, seq)
)
 WITHOUT ROWID;

CREATE TABLE sample_events (
    boot INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    time FLOAT NOT NULL,
    running INTEGER,
    waiting INTEGER,
    kv_usage FLOAT,
    prompt_tokens_total INTEGER,
    output_tokens_total INTEGER,
    retractions_total INTEGER,
    prompt_tokens_per_s FLOAT,
    output_tokens_per_s FLOAT,
    requests_per_s FLOAT,
    cache_hit_rate FLOAT,
    ttft_p50_ms FLOAT,
    ttft_p99_ms FLOAT,
    itl_p50_ms FLOAT,
    itl_p99_ms FLOAT,
    lower_bounds VARCHAR NOT NULL,
    PRIMARY KEY (boot, seq)
)
 WITHOUT ROWID;

CREATE TABLE step_blocks (
    boot INTEGER NOT NULL,
    block INTEGER NOT NULL,
    steps INTEGER NOT NULL,
    longest_gap_ms FLOAT NOT NULL,
    retractions INTEGER NOT NULL,
    totals VARCHAR NOT NULL,
    PRIMARY KEY (boot, block)
);
