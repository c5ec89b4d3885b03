-- The runs of formats 1 and 2, whose errors may quote a request.
CREATE TABLE early_runs (
    run_id INTEGER PRIMARY KEY REFERENCES run_records (run_id) ON DELETE CASCADE
);
INSERT INTO early_runs SELECT run_id FROM run_records;
