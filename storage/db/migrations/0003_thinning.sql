ALTER TABLE step_blocks ADD COLUMN thinned BOOLEAN NOT NULL DEFAULT 0;

-- What is left of the steps that `--keep-steps` deleted from one grain of time in one block.
CREATE TABLE thinned_steps (
    boot INTEGER NOT NULL,
    seq INTEGER NOT NULL,  -- the middle one's, which decides in which range they all lie
    first_seq INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    time FLOAT NOT NULL,  -- when the grain began
    longest_gap_ms FLOAT,
    totals VARCHAR NOT NULL,
    digest BLOB NOT NULL,
    PRIMARY KEY (boot, seq)
);
