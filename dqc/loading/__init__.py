"""A source and a recipe become a load plan, whose tensors stream into memory or into files."""
