"""Fitting a field whose state has more columns than were measured."""
