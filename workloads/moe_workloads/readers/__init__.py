"""One module for each family of trace formats; `detection` selects the format of a file."""
