"""Triton kernels.

Whatever changes from step to step reaches a kernel through device memory or the size of its grid,
never as an argument. So each compiles once for a model, and a captured CUDA graph fits every step
of its tier (capture size). Padding rows hold garbage, and nothing lasting is written from them.

Names that the kernels share: `real` masks off padding rows, `inside` is the mask of a load or
store, and `at` is an address or offset. Upper-case offsets such as COUNT are in records.py.
"""
