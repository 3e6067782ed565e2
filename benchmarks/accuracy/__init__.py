"""Values and gradients against mpmath: the long sweep, and the cases that the tests share."""
