"""One replica's engine, with no I/O: schedule, execute, commit."""
