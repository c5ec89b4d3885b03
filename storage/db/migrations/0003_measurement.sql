-- storage/db/upgrades.py works out both for the engines that scheduled asynchronously, and sums
-- their blocks afresh. In any other, no launch held up the step before.
ALTER TABLE step_events ADD COLUMN launch_ms FLOAT NOT NULL DEFAULT 0;
ALTER TABLE step_events ADD COLUMN lent_ms FLOAT;

ALTER TABLE sample_events ADD COLUMN histograms VARCHAR NOT NULL DEFAULT '{}';
ALTER TABLE run_records DROP COLUMN result;
-- Digests now hold the waits of every request, and are worked out again when they are next read.
UPDATE step_blocks SET digest = NULL;

-- Every run with trials was stored as a recipe's.
UPDATE run_records SET kind = CASE
    WHEN json_type(context, '$.switchback') = 'object' THEN 'switchback'
    WHEN json_type(context, '$.replayed') = 'text' THEN 'replay'
    WHEN json_type(context, '$.tuning') = 'object' THEN 'tune'
    WHEN json_type(context, '$.capacity') = 'object' THEN 'capacity'
    ELSE kind END
WHERE kind = 'recipe';
