-- The release of format 2 migrated under a running recorder of format 1, whose later rows lack what
-- 0002_second.sql filled in. storage/db/upgrades.py sums their blocks afresh.
CREATE TEMP TABLE late_steps AS
SELECT boot, min(seq) AS first_seq, max(seq) AS last_seq FROM step_events
WHERE decode_tokens IS NULL AND boot NOT IN (
    SELECT boot FROM boot_records, json_each(description, '$.missing')
    WHERE value = 'decode_tokens')
GROUP BY boot;

UPDATE step_events SET decode_tokens = decode_reqs,
    draft_reqs = iif(schedule_ms IS NULL, NULL, 0),
    draft_tokens = iif(schedule_ms IS NULL, NULL, 0),
    accepted_tokens = iif(schedule_ms IS NULL, NULL, 0)
WHERE decode_tokens IS NULL AND boot IN (SELECT boot FROM late_steps);

UPDATE boot_records SET description = json_insert(description, '$.missing[#]', 'draft_reqs',
    '$.missing[#]', 'draft_tokens', '$.missing[#]', 'accepted_tokens')
WHERE boot IN (SELECT boot FROM late_steps) AND json_array_length(description, '$.missing') > 0
    AND 'draft_reqs' NOT IN (SELECT value FROM json_each(description, '$.missing'));
