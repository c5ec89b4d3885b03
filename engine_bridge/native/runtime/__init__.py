"""Models and kernels: the only package that imports torch."""
