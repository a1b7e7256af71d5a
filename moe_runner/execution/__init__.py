"""Executes work items on Ray actors, and verifies their outputs."""
