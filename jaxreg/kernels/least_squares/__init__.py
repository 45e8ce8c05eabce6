"""Linear least squares kernels, shared by all data layouts."""
