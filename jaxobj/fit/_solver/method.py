"""What the solver's loop asks of a method."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxobj._curvature.problem import Point, Problem
from jaxobj._curvature.quadratic import Quadratic


class Advance(NamedTuple):
    """What a method's run of steps leaves."""

    point: Point
    state: Any
    steps: Array
    easing: Array  # The damping is still falling, so a short step is no sign of the end.
    settled: Array  # The steps died out close to where the curvature was measured.


class Method(Protocol):
    """A way to take steps on a problem. The loop measures the curvature, and gives the verdict."""

    problem: Problem
    polishes: bool
    """Whether steps are so cheap that it should go on until rounding ends its progress."""
    patience: int
    """Steps without progress before giving up."""

    def init(self, point: Point) -> Any:
        """The method's state at the start."""
        ...

    def advance(
        self, point: Point, state: Any, quadratic: Quadratic, residual: Array, budget: Array
    ) -> Advance:
        """Takes at most `budget` steps, stopping when a new check is worth its cost."""
        ...

    def regrets(self, state: Any, quadratic: Quadratic) -> Array:
        """Whether the next `advance` will take the last steps back."""
        ...
