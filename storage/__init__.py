"""History: tables, migrations, the recorder and queries."""
