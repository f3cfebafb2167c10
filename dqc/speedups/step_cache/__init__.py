"""The step cache."""
