"""A fitted field written down: as text, SymPy, LaTeX and a table."""
