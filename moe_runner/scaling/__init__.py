"""Scaling experiments: estimate a trace at many settings and compare the results."""
