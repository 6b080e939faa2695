"""The one gate for input: arrays, tables and files in, flat trajectories out."""
