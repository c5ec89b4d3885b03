"""The kinds of run and comparison. Each has a plan and an answer, and shares the runner."""
