"""Fold the modulation. A layer that sees only the time has its inputs on one curve, which a small basis B spans.

So it keeps W·B in place of its weight W, and multiplies that by its input's coordinates in the basis.
"""
