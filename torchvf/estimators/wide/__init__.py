"""Networks and grids: each output is a function of a few arguments, found among thousands."""
