"""Questions to the history: summaries, token gaps, series and a user's own SQL."""
