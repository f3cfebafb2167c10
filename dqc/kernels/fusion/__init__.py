"""Prologue fusion: a quantizer computes its own input, such as a norm or a GELU, which then never reaches memory.

`rewrite` finds each quantizer in a graph. `region` decides how much of its producer it takes over, and `translation`
turns that into a `program` for one row, which `operators` take as an argument. Its `ending` is what the quantizer does
to that row. At the first call, `source` writes both out in Triton, `kernel` compiles that, and `check` holds it to the
program's `twin` in plain torch. Importing `rewrite` and `operators` does not import Triton.
"""
