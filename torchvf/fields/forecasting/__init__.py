"""Denoising, forecasts and scores: what a fitted field makes of noisy histories."""
