"""`SmoothField` and its parts."""
