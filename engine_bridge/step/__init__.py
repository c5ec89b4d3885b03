"""Plain data that passes between scheduler and executor: request, plan, result and cache layout."""
