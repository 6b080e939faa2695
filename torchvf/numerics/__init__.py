"""Plain tensor functions, with no knowledge of fields or files."""
