"""The plain torch backend, for any device and dtype. The tuned kernels are checked against it."""
