"""The plain torch path: any device, any dtype, and the yardstick for the tuned kernels."""
