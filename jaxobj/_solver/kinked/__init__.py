"""Minimises an objective whose likelihood has kinks, by sequential quadratic programming.

Each round linearises the residuals, keeps their kinks, and solves that model by the interior-point
method. For a linear model with a fixed scale, one round is exact. The multipliers then define a
smooth objective with the same minimiser, on which the usual verdict is given.
"""
