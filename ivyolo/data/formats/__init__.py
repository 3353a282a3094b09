"""Reading label files, and reading and writing result files."""
