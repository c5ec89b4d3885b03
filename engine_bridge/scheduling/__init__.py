"""Who runs in each step: admission, pacing and the scheduler."""
