"""Errors, array helpers and file output that the kernels, the workloads and the runner all use."""
