"""The tuned CPU path: a plain C library in csrc/, and the backend that drives it."""
