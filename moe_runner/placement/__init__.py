"""Assigns experts to devices: the policies, their evaluation, and the servers' placement files."""
