"""Drift and diffusion, for data whose dynamics are noisy."""
