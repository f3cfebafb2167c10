"""Prologue fusion: a quantizer computes its own input, such as a norm or a GELU, which then never reaches memory.

`rewrite` finds each quantizer in a graph, and `region` decides how much of its producer it takes over. That becomes a
`program` for one row, which `operators` take as an argument. At the first call, `kernel` writes it out in Triton, and
`check` holds that to the program in plain torch. Importing `rewrite` and `operators` does not import Triton.
"""
