"""Run directories: how they are written, and the run data that is read from them."""
