"""The nearest-neighbour estimator, refined and to the letter of the paper."""
