"""Using a fitted field with a neural network."""
