-- storage/db/upgrades.py works out both for the engines that scheduled asynchronously, and sums
-- their blocks afresh. In any other, no launch held up the step before.
ALTER TABLE step_events ADD COLUMN launch_ms FLOAT NOT NULL DEFAULT 0;
ALTER TABLE step_events ADD COLUMN lent_ms FLOAT;
