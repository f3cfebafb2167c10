"""Kernels and their launchers. Backends decide when to call them."""
