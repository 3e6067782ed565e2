"""A progress bar that a compiled loop, or one on the host, can drive."""

from typing import Any

import jax
from jax import Array, lax
from tqdm import tqdm


class Progress:
    """Made while tracing. Each run of the compiled loop opens a bar, and `close` ends it."""

    def __init__(self, shown: bool, label: str, total: int | None) -> None:
        self.shown, self.label, self.total = shown, label, total
        self.bar: Any = None

    def report(self, step: Any, figure: Any) -> None:
        """Shows the step and a figure. With a known total, only about 200 reports reach Python."""
        if self.shown and not isinstance(figure, Array):
            self._draw(step, figure)
        elif self.shown:
            every = max(1, (self.total or 0) // 200)
            lax.cond(
                step % every == 0,
                lambda: jax.debug.callback(self._draw, step, figure),
                lambda: None,
            )

    def tick(self) -> None:
        """Counts one more step, where the loop does not know how many it has taken."""
        if self.shown:
            jax.debug.callback(lambda: self._open().update())

    def close(self, step: Any, figure: Any) -> None:
        """Shows the last step and ends the bar."""
        if self.shown and not isinstance(figure, Array):
            self._finish(step, figure)
        elif self.shown:
            jax.debug.callback(self._finish, step, figure)

    def _open(self) -> Any:
        if self.bar is None:
            self.bar = tqdm(total=self.total, unit="step")
        return self.bar

    def _draw(self, step: Any, figure: Any) -> None:
        self._open().set_postfix_str(f"{self.label}={float(figure):.4g}", refresh=False)
        self.bar.update(max(0, int(step) - self.bar.n))

    def _finish(self, step: Any, figure: Any) -> None:
        self._draw(step, figure)
        self.bar.close()
        self.bar = None
