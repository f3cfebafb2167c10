"""Run a stored or a live model, and keep what it makes."""
