"""Speed beside the fastest peer, measured in the same run. `make bench` runs all; ONLY=name runs one."""
