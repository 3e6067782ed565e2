"""Reading what a user's function returns."""

from typing import Any


def split_aux(output: Any, has_aux: bool, name: str) -> tuple[Any, Any]:
    """The values and the auxiliary output of the function called `name`."""
    if has_aux:
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError(f"With has_aux=True, {name} must return a pair, (values, aux).")
        return output[0], output[1]
    if isinstance(output, tuple):
        raise TypeError(
            f"{name} returned a tuple. Return the values alone, or for (values, aux) build "
            "the objective with has_aux=True."
        )
    return output, None
