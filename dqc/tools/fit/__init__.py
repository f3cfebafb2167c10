"""Say which recipes and which offloading fit a card, from a model's configs and headers alone."""
