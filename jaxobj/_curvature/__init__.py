"""An objective as a function of one flat vector, and its curvature."""
