"""New traces: synthesized, or recorded from a model."""
