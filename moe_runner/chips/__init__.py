"""Chips as data: the `Chip` record and one TOML preset for each part."""
