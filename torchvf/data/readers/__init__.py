"""From files and DataFrames to checked rows: read right, or refused with the cause."""
