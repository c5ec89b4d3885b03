"""What runs and tunings report, as plain data."""
