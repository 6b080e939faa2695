"""Known equations with unknown parameters."""
