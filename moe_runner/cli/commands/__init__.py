"""One module for each command. It parses options, calls the function of the same name, and prints."""
