"""The search for a law: short equations in the user's own coordinates."""
