"""`ab --replay`: recorded traffic, simulated as it was served and with a change."""
