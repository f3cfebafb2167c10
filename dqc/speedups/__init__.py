"""Speed-ups."""
