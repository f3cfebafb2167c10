"""Block-sparse attention that needs no training.

`tokens` sets aside those that stay exact. `ordering` sorts the others into blocks of like tokens. `blocks` chooses the
pairs of blocks to compute, and makes a summary of each block of keys to stand in for it elsewhere. `reference` defines
the result, and `flex` computes it with torch's FlexAttention. `attention` joins these steps.
"""
