"""What a field says of its system: where it rests, how stable it is, and how it oscillates."""
