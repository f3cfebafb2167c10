"""Prologue fusion: a quantizer computes its own input, such as a norm or a GELU, which then never reaches memory.

`rewrite` finds each quantizer in a graph. `region` decides how much of its producer it takes over, and `translation`
turns that into a `program` for one row, which `operators` take as an argument. At the first call, `source` writes the
program out in Triton, and `kernel` launches it. Only `kernel` imports Triton.
"""
