"""What one Ascend chip computes: number formats, layouts, tile schedules and the kernels themselves."""
