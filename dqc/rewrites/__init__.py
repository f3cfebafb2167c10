"""Changes of a model's structure that keep its function."""
