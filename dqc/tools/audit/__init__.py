"""`dqc inspect --against`: a file's weights beside its base model's, a few rows at a time.

`pairs` lines the tensors up, `expected` says what error each format explains, `measuring` finds the real one,
`causes` tries repairs on a layer that is too far off, and `run` puts the verdict together.
"""
