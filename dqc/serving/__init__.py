"""For running servers: warm-up, new weights in place, and starting from a neighbour or a shared cache."""
