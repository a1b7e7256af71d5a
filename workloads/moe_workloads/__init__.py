"""Model shapes and routing traces: the workloads that run on the chips."""
