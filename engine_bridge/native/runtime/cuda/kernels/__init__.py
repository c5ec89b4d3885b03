"""Triton kernels.

Whatever changes from step to step reaches a kernel through device memory or the size of its grid,
never as an argument. So each compiles once for a model, and a captured graph fits every step of
its tier. Rows past the step's real tokens hold anything, and nothing lasting is written from them.
"""
