"""From trajectories to likelihoods: nodes, the integral form, shooting, and validation."""
