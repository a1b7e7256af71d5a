"""The `Trace` record, and the functions that measure, validate, resample and write one."""
