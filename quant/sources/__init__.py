"""Models, examples and data, by the names that the command line takes."""
