-- The history's public surface. Every migration makes these afresh, so a change here needs one.
-- Lookups are subqueries, which cost nothing unless a query names their column, and CROSS JOIN
-- keeps SQLite from starting at the large table. Without INDEXED BY it would read a whole boot for
-- each request.

CREATE VIEW runs AS
SELECT run_id, kind, name, label, state, note, verdict,
    strftime('%Y-%m-%dT%H:%M:%fZ', started_unix, 'unixepoch') AS started,
    strftime('%Y-%m-%dT%H:%M:%fZ', ended_unix, 'unixepoch') AS ended,
    model, device, simulated, url, seed, recipe, policy, versions
FROM run_records;

-- A trial of format 1 or 2 has its p95 only among its quantiles.
CREATE VIEW trials AS
SELECT run_id, trial_id, cell, arm, repeat, valid, problems, output_hash, seed, policy,
    json_extract(metrics, '$.requests') AS requests,
    json_extract(metrics, '$.completed') AS completed,
    json_extract(metrics, '$.cancelled') AS cancelled,
    json_extract(metrics, '$.rejected') AS rejected,
    json_extract(metrics, '$.failed') AS failed,
    json_extract(metrics, '$.timeout') AS timeout,
    json_extract(metrics, '$.oom') AS oom,
    json_extract(metrics, '$.unsupported') AS unsupported,
    json_extract(metrics, '$.zero_output') AS zero_output,
    json_extract(metrics, '$.prompt_tokens') AS prompt_tokens,
    json_extract(metrics, '$.output_tokens') AS output_tokens,
    json_extract(metrics, '$.duration_s') AS duration_s,
    json_extract(metrics, '$.output_tokens_per_s') AS output_tokens_per_s,
    json_extract(metrics, '$.requests_per_s') AS requests_per_s,
    json_extract(metrics, '$.goodput_per_s') AS goodput_per_s,
    json_extract(metrics, '$.ttft_p50_ms') AS ttft_p50_ms,
    json_extract(metrics, '$.ttft_p90_ms') AS ttft_p90_ms,
    json_extract(metrics, '$.ttft_p99_ms') AS ttft_p99_ms,
    json_extract(metrics, '$.ttft_max_ms') AS ttft_max_ms,
    json_extract(metrics, '$.tpot_p50_ms') AS tpot_p50_ms,
    json_extract(metrics, '$.tpot_p90_ms') AS tpot_p90_ms,
    json_extract(metrics, '$.tpot_p99_ms') AS tpot_p99_ms,
    json_extract(metrics, '$.tpot_max_ms') AS tpot_max_ms,
    json_extract(metrics, '$.itl_p50_ms') AS itl_p50_ms,
    json_extract(metrics, '$.itl_p90_ms') AS itl_p90_ms,
    json_extract(metrics, '$.itl_p99_ms') AS itl_p99_ms,
    json_extract(metrics, '$.itl_max_ms') AS itl_max_ms,
    json_extract(metrics, '$.e2e_p50_ms') AS e2e_p50_ms,
    json_extract(metrics, '$.e2e_p90_ms') AS e2e_p90_ms,
    json_extract(metrics, '$.e2e_p99_ms') AS e2e_p99_ms,
    json_extract(metrics, '$.e2e_max_ms') AS e2e_max_ms,
    json_extract(metrics, '$.injected_ttft_p50_ms') AS injected_ttft_p50_ms,
    json_extract(metrics, '$.steps') AS steps,
    json_extract(metrics, '$.decode_only_steps') AS decode_only_steps,
    json_extract(metrics, '$.prefill_steps') AS prefill_steps,
    json_extract(metrics, '$.copacked_steps') AS copacked_steps,
    json_extract(metrics, '$.contended_steps') AS contended_steps,
    json_extract(metrics, '$.stall_steps') AS stall_steps,
    json_extract(metrics, '$.stall_total_ms') AS stall_total_ms,
    json_extract(metrics, '$.stall_p50_ms') AS stall_p50_ms,
    json_extract(metrics, '$.stall_p99_ms') AS stall_p99_ms,
    json_extract(metrics, '$.stall_max_ms') AS stall_max_ms,
    json_extract(metrics, '$.decode_step_p50_ms') AS decode_step_p50_ms,
    json_extract(metrics, '$.decode_step_p99_ms') AS decode_step_p99_ms,
    json_extract(metrics, '$.schedule_p99_ms') AS schedule_p99_ms,
    json_extract(metrics, '$.prefill_tokens_per_s') AS prefill_tokens_per_s,
    json_extract(metrics, '$.decode_tokens_per_s') AS decode_tokens_per_s,
    json_extract(metrics, '$.prefill_share') AS prefill_share,
    json_extract(metrics, '$.retractions') AS retractions,
    json_extract(metrics, '$.cached_tokens') AS cached_tokens,
    json_extract(metrics, '$.peak_running') AS peak_running,
    json_extract(metrics, '$.peak_memory_bytes') AS peak_memory_bytes,
    json_extract(metrics, '$.asked_prompt_tokens') AS asked_prompt_tokens,
    json_extract(metrics, '$.asked_output_tokens') AS asked_output_tokens,
    json_extract(metrics, '$.goodput_share') AS goodput_share,
    json_extract(metrics, '$.tokens_per_chunk') AS tokens_per_chunk,
    json_extract(metrics, '$.asked_qps') AS asked_qps,
    json_extract(metrics, '$.achieved_qps') AS achieved_qps,
    json_extract(metrics, '$.send_delay_p50_ms') AS send_delay_p50_ms,
    json_extract(metrics, '$.send_delay_max_ms') AS send_delay_max_ms,
    json_extract(metrics, '$.peak_concurrency') AS peak_concurrency,
    metrics,
    json_extract(metrics, '$.acceptance_rate') AS acceptance_rate,
    json_extract(metrics, '$.tokens_per_decode') AS tokens_per_decode,
    coalesce(json_extract(metrics, '$.ttft_p95_ms'),
        json_extract(detail, '$.distributions.ttft.quantiles_ms[20]')) AS ttft_p95_ms,
    coalesce(json_extract(metrics, '$.tpot_p95_ms'),
        json_extract(detail, '$.distributions.tpot.quantiles_ms[20]')) AS tpot_p95_ms,
    coalesce(json_extract(metrics, '$.itl_p95_ms'),
        json_extract(detail, '$.distributions.itl.quantiles_ms[20]')) AS itl_p95_ms,
    coalesce(json_extract(metrics, '$.e2e_p95_ms'),
        json_extract(detail, '$.distributions.e2e.quantiles_ms[20]')) AS e2e_p95_ms,
    json_extract(metrics, '$.unfinished') AS unfinished,
    json_extract(metrics, '$.completed_share') AS completed_share,
    json_extract(detail, '$.server') AS server
FROM trial_records;

CREATE VIEW steps AS
SELECT run_id, trial_id,
    (SELECT cell FROM trial_records t WHERE t.trial_id = s.trial_id) AS cell,
    (SELECT arm FROM trial_records t WHERE t.trial_id = s.trial_id) AS arm,
    (SELECT repeat FROM trial_records t WHERE t.trial_id = s.trial_id) AS repeat,
    boot_id, seq, step, replica, time, unix_time, started_at,
    duration_ms, schedule_ms, execute_ms, gap_ms,
    CASE WHEN prefill_tokens = 0 THEN 'decode' WHEN decode_reqs > 0 THEN 'stall' ELSE 'prefill' END
        AS step_class,
    {step_fields},  -- the rest of StepEvent's, in their order
    duration_ms + launch_ms - ifnull(lent_ms, 0) AS work_ms, server
FROM (
    SELECT r.run_id, b.boot_id, b.server, UNIX_TIME(b, e.time) AS unix_time, e.*,
        (SELECT CASE WHEN t.last_seq >= e.seq THEN t.trial_id END FROM trial_ranges t
         WHERE t.run_id = r.run_id AND t.boot = e.boot AND t.first_seq <= e.seq
         ORDER BY t.first_seq DESC LIMIT 1) AS trial_id
    FROM run_ranges r
    CROSS JOIN boot_records b ON b.boot = r.boot
    CROSS JOIN step_events e ON e.boot = r.boot AND e.seq BETWEEN r.first_seq AND r.last_seq
) s;

-- A request's row grows from its latest event in the run. Its sender's record is joined to it, and
-- stands alone where the engine left no event.
CREATE VIEW requests AS
SELECT e.run_id, e.trial_id, t.cell, t.arm, t.repeat, e.boot_id, e.request_id, e.client_id,
    c.role, e.replica,
    coalesce(c.outcome, iif(e.outcome IN ('stop', 'length'), 'completed', e.outcome)) AS outcome,
    e.outcome AS finish_reason, coalesce(c.error, e.error) AS error,
    e.prompt_tokens, iif(e.phase = 'end', e.output_tokens, c.output_tokens) AS output_tokens,
    e.cached_tokens, e.max_tokens, e.retractions,
    e.arrived_at, e.admitted_at, e.first_token_at, e.ended_at,
    UNIX_TIME(e, e.arrived_at) AS unix_time, c.due_s, c.send_delay_ms,
    1000 * (e.admitted_at - e.arrived_at) AS queue_ms,
    iif(c.trial_id IS NULL, 1000 * (e.first_token_at - e.arrived_at), c.ttft_ms) AS ttft_ms,
    iif(c.trial_id IS NULL AND e.output_tokens > 1,
        1000 * (e.ended_at - e.first_token_at) / (e.output_tokens - 1), c.tpot_ms) AS tpot_ms,
    c.itl_max_ms,
    iif(c.trial_id IS NULL, 1000 * (e.ended_at - e.arrived_at), c.e2e_ms) AS e2e_ms,
    coalesce(e.prompt_hash, c.prompt_hash) AS prompt_hash,
    coalesce(e.output_hash, c.output_hash) AS output_hash,
    e.user, e.priority, e.open_ended,
    coalesce(e.client_id, e.request_id) AS name, e.reusable_tokens, e.server
FROM (
    SELECT r.run_id, b.boot_id, b.server, b.started_unix, e.*,
        iif(e.phase = 'end', e.time, NULL) AS ended_at,
        (SELECT min(time) FROM request_events o INDEXED BY request_events_by_request
         WHERE o.request_id = e.request_id AND o.boot = e.boot AND phase = 'arrival') AS arrived_at,
        (SELECT min(time) FROM request_events o INDEXED BY request_events_by_request
         WHERE o.request_id = e.request_id AND o.boot = e.boot AND phase = 'admission') AS admitted_at,
        (SELECT min(time) FROM request_events o INDEXED BY request_events_by_request
         WHERE o.request_id = e.request_id AND o.boot = e.boot AND phase = 'first_token') AS first_token_at,
        (SELECT count(*) FROM request_events o INDEXED BY request_events_by_request
         WHERE o.request_id = e.request_id AND o.boot = e.boot AND phase = 'retraction') AS retractions,
        (SELECT t.trial_id FROM request_events o INDEXED BY request_events_by_request
         CROSS JOIN trial_ranges t
         WHERE o.request_id = e.request_id AND o.boot = e.boot AND t.run_id = r.run_id
         AND t.boot = o.boot AND o.seq BETWEEN t.first_seq AND t.last_seq
         ORDER BY o.seq LIMIT 1) AS trial_id
    FROM run_ranges r
    CROSS JOIN boot_records b ON b.boot = r.boot
    CROSS JOIN request_events e ON e.boot = r.boot AND e.seq BETWEEN r.first_seq AND r.last_seq
    WHERE e.phase = 'end' OR NOT EXISTS (
        SELECT 1 FROM request_events o INDEXED BY request_events_by_request CROSS JOIN run_ranges later
        WHERE o.request_id = e.request_id AND o.boot = e.boot AND o.seq > e.seq
        AND later.run_id = r.run_id AND later.boot = e.boot
        AND o.seq BETWEEN later.first_seq AND later.last_seq)
) e
LEFT JOIN trial_records t ON t.trial_id = e.trial_id
LEFT JOIN client_requests c ON c.trial_id = e.trial_id AND c.client_id = e.client_id
UNION ALL
SELECT t.run_id, t.trial_id, t.cell, t.arm, t.repeat, NULL, NULL, c.client_id, c.role, NULL,
    c.outcome, NULL, c.error, c.prompt_tokens, c.output_tokens, NULL, c.max_tokens, NULL,
    NULL, NULL, NULL, NULL, NULL, c.due_s, c.send_delay_ms, NULL,
    c.ttft_ms, c.tpot_ms, c.itl_max_ms, c.e2e_ms, c.prompt_hash, c.output_hash,
    NULL, NULL, NULL, c.client_id, NULL,
    (SELECT server FROM trial_ranges r JOIN boot_records USING (boot) WHERE r.trial_id = t.trial_id
     GROUP BY r.trial_id HAVING count(DISTINCT server) = 1)
FROM trial_records t
CROSS JOIN client_requests c ON c.trial_id = t.trial_id
WHERE NOT EXISTS (
    SELECT 1 FROM trial_ranges r CROSS JOIN request_events e INDEXED BY request_events_by_client
    WHERE r.trial_id = t.trial_id AND e.client_id = c.client_id AND e.boot = r.boot
    AND e.seq BETWEEN r.first_seq AND r.last_seq);

CREATE VIEW policy_changes AS
SELECT r.run_id, b.boot_id, e.seq, e.time, UNIX_TIME(b, e.time) AS unix_time, e.policy_version,
    e."before", e."after", b.server
FROM run_ranges r
CROSS JOIN boot_records b ON b.boot = r.boot
CROSS JOIN policy_events e ON e.boot = r.boot AND e.seq BETWEEN r.first_seq AND r.last_seq;

CREATE VIEW samples AS
SELECT r.run_id, b.boot_id, e.seq, e.time, UNIX_TIME(b, e.time) AS unix_time,
    running, waiting, kv_usage, prompt_tokens_total, output_tokens_total, retractions_total,
    prompt_tokens_per_s, output_tokens_per_s, requests_per_s, cache_hit_rate,
    ttft_p50_ms, ttft_p99_ms, itl_p50_ms, itl_p99_ms, lower_bounds, b.server
FROM run_ranges r
CROSS JOIN boot_records b ON b.boot = r.boot
CROSS JOIN sample_events e ON e.boot = r.boot AND e.seq BETWEEN r.first_seq AND r.last_seq;

-- Gaps are worked out from what is stored, so they cannot disagree with it. One may begin where a
-- run's range does, or just after a stored range; a range that was cut ends in one of unknown size.
CREATE VIEW gaps AS
SELECT run_id, boot_id, first_seq, last_seq, last_seq - first_seq + 1 AS events, cause, server
FROM (
    SELECT run_id, boot, start AS first_seq, 'dropped' AS cause,
        min(last_seq, coalesce((SELECT min(first_seq) - 1 FROM stored_ranges s
                                WHERE s.boot = g.boot AND s.first_seq > start), last_seq))
            AS last_seq
    FROM (
        SELECT run_id, boot, first_seq AS start, last_seq FROM run_ranges r
        WHERE first_seq <= last_seq AND NOT EXISTS (
            SELECT 1 FROM stored_ranges s
            WHERE s.boot = r.boot AND r.first_seq BETWEEN s.first_seq AND s.last_seq)
        UNION ALL
        SELECT r.run_id, r.boot, s.last_seq + 1, r.last_seq FROM run_ranges r
        JOIN stored_ranges s ON s.boot = r.boot AND s.last_seq BETWEEN r.first_seq AND r.last_seq - 1
    ) g
    UNION ALL
    SELECT run_id, boot, last_seq + 1, 'interrupted',
        (SELECT min(first_seq) - 1 FROM run_ranges later
         WHERE later.run_id = r.run_id AND later.boot = r.boot AND later.first_seq > r.last_seq + 1)
    FROM run_ranges r WHERE cut
)
JOIN boot_records USING (boot);

-- An alert whose recorder was killed has no end of its own, and is taken to end when last seen.
CREATE VIEW alerts AS
SELECT run_id, alert_id, kind, title, severity, evidence, cause, remedy, metric, threshold, worst,
    strftime('%Y-%m-%dT%H:%M:%fZ', round(UNIX_TIME(a, started_at), 3), 'unixepoch') AS started,
    strftime('%Y-%m-%dT%H:%M:%fZ', round(UNIX_TIME(a, ended), 3), 'unixepoch') AS ended,
    coalesce(ended_by, iif(ended IS NULL, NULL, 'stop')) AS ended_by,
    UNIX_TIME(a, started_at) AS unix_time, boot_id, started_at, seen_at, ended AS ended_at,
    first_seq, last_seq, iif(kind = 'recorder', NULL, server) AS server
FROM (
    SELECT DISTINCT r.run_id, b.boot_id, b.server, b.started_unix, a.*,
        coalesce(a.ended_at, iif(EXISTS (
            SELECT 1 FROM run_records live WHERE live.state = 'running' AND live.kind = 'recording'
            AND live.run_id IN (SELECT run_id FROM run_ranges WHERE boot = a.boot)
        ), NULL, a.seen_at)) AS ended
    FROM run_ranges r
    CROSS JOIN boot_records b ON b.boot = r.boot
    CROSS JOIN alert_records a ON a.boot = r.boot AND a.last_seq >= r.first_seq
        AND a.first_seq <= max(r.last_seq, 1)  -- a server may fail before its first event
) a;

-- A server is described by its latest boot. One that never answered has only the recorder's word.
CREATE VIEW servers AS
SELECT n.run_id, n.server, coalesce(s.url, b.url) AS url,
    json_extract(b.description, '$.server') AS engine,
    json_extract(b.description, '$.status.version') AS version,
    json_extract(b.description, '$.model') AS model,
    json_extract(b.description, '$.device') AS device,
    json_array_length(b.description, '$.status.replicas') AS replicas,
    coalesce((SELECT "after" FROM policy_events e WHERE e.boot = b.boot AND e.seq <= n.last_seq
              ORDER BY seq DESC LIMIT 1),
             (SELECT "before" FROM policy_events e WHERE e.boot = b.boot ORDER BY seq LIMIT 1),
             json_extract(b.description, '$.policy')) AS policy,
    s.state, s.problem, n.boots, b.boot_id,
    strftime('%Y-%m-%dT%H:%M:%fZ', b.started_unix, 'unixepoch') AS booted,
    strftime('%Y-%m-%dT%H:%M:%fZ', s.first_seen_unix, 'unixepoch') AS first_seen,
    strftime('%Y-%m-%dT%H:%M:%fZ', s.last_seen_unix, 'unixepoch') AS last_seen
FROM (
    -- SQLite takes `last_seq` from the row that has the greatest `boot`.
    SELECT run_id, server, count(boot) AS boots, max(boot) AS boot, last_seq
    FROM (
        SELECT run_id, server, boot, max(last_seq) AS last_seq
        FROM run_ranges JOIN boot_records USING (boot) GROUP BY run_id, boot
        UNION ALL
        SELECT run_id, server, NULL, NULL FROM server_records
    )
    GROUP BY run_id, server
) n
LEFT JOIN boot_records b ON b.boot = n.boot
LEFT JOIN server_records s ON s.run_id = n.run_id AND s.server = n.server;

CREATE VIEW thinned AS
SELECT r.run_id, b.boot_id, e.first_seq, e.last_seq, e.time, UNIX_TIME(b, e.time) AS unix_time,
    json_extract(totals, '$.sums.steps') AS steps,
    json_extract(totals, '$.sums.output_tokens') AS output_tokens,
    json_extract(totals, '$.sums.decode_tokens') AS decode_tokens,
    json_extract(totals, '$.sums.decode_ms') AS work_ms,
    e.longest_gap_ms, b.server
FROM run_ranges r
CROSS JOIN boot_records b ON b.boot = r.boot
CROSS JOIN thinned_steps e ON e.boot = r.boot AND e.seq BETWEEN r.first_seq AND r.last_seq;
