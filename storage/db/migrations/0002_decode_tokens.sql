ALTER TABLE step_events ADD COLUMN decode_tokens INTEGER;

-- Until now each decode yielded one token.
UPDATE step_events SET decode_tokens = decode_reqs;
