"""Scores between two pictures, two tensors or two sets of scores."""
