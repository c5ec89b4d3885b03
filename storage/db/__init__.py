"""The SQLite file: its schema, and what reads and writes each table."""
