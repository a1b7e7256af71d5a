"""Reads text, JSON and table files, with errors that name the file and line."""
