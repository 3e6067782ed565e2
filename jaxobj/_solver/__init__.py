"""The solver behind `minimize` and the error bars.

Only the user's objective is compiled, as a few functions of one flat vector (`flat`, `curvature`,
`problem`). The methods (`newton`, `kinked`) and the `verdict` are written against
`backend`, so the same source runs in NumPy in a plain call, and is traced under a transformation.
`entry` is the way in, and `stages` puts a fit together.
"""
