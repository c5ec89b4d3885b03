"""Step processes, and the one front door before them."""
