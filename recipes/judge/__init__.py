"""From requests and steps to metrics, intervals, verdicts and explanations."""
