"""The Python functions behind the commands, and the public `Run`."""
