"""Running recipes: trials in order, stored as they end."""
