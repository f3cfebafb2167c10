"""For many running servers: new weights in place, weights from a neighbour, and a shared cache."""
