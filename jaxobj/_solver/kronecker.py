"""A preconditioner for a linear model with several outputs, such as a softmax regression.

Its parameters form one matrix of features × classes, and its Hessian is close to a Kronecker
product of one factor for each axis. So the Hessian is nearly diagonal in the factors' eigenvectors,
even if the features are correlated. K-FAC uses the same structure.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxobj._core.pseudo_random import pseudo_random
from jaxobj._solver.backend import Array, map_rows, namespace, set_at, when, xp
from jaxobj._solver.flat import FlatObjective
from jaxobj._solver.krylov import Product

_SAMPLES = 3  # So many for each dimension give a factor to within 60% in every direction.
_LEAST_PROBES = 12  # They give each entry of the diagonal to about a fifth.
_MOST_PROBES, _LONGEST_AXIS = 256, 2000  # Beyond these the eigenvectors cost more than they save.
_SPREAD = 2  # Eigenvalues whose mean square is below this times their squared mean need no help.


class Kronecker(NamedTuple):
    """The eigenvectors of the two factors, and the Hessian's diagonal in their basis."""

    indices: Array  # the place in the flat vector of each entry of the matrix
    features: Array
    classes: Array
    diagonal: Array  # It is 0 while there is no need to precondition.

    @classmethod
    def of(cls, flat: FlatObjective, zeros: Array) -> Self | None:
        """One that is not yet measured, or `None` if the parameters form no suitable matrix."""
        shapes, size = flat.layout.shapes, flat.layout.size
        classes = min(set.intersection(*map(set, shapes)) - {0, 1}, default=1)
        shape = size // classes, classes
        longest = min(_LONGEST_AXIS, flat.rows // _SAMPLES)
        if min(shape) == 1 or max(shape) > longest or _probes(shape) > _MOST_PROBES:
            return None
        leaves = np.split(np.arange(size, dtype=np.int32), flat.layout.ends[:-1])
        rows = (
            np.moveaxis(leaf.reshape(own), own.index(classes), -1).reshape(-1, classes)
            for leaf, own in zip(leaves, shapes, strict=True)
        )
        indices = np.concatenate([*rows])
        blank = zeros[indices]
        return cls(indices, xp.diag(blank[:, 0]), xp.diag(blank[0]), blank)

    def measured(self, product: Product, like: Array) -> Self:
        """The Hessian stretches random matrices along the eigenvectors, which reveals those."""
        first = xp.sign(pseudo_random(like, 0))
        image = product(first)
        unit = abs(image).max()  # Squares of the products themselves may be out of range.

        def measure() -> Self:
            count = _probes(self.indices.shape)
            signs = xp.sign(pseudo_random(xp.tile(like, count), 0)).reshape(count, -1)
            images = map_rows(product, signs)[:, self.indices] / unit
            images = xp.nan_to_num(images, posinf=0, neginf=0)
            grams = (xp.tensordot(images, images, ((0, axis),) * 2) for axis in (2, 1))
            features, classes = (namespace(images).linalg.eigh(gram)[1] for gram in grams)
            sizes = xp.sqrt(xp.square(features.T @ images @ classes).mean(0))
            # Along a flat direction there is only roundoff, which must not be amplified.
            least = float(np.finfo(sizes.dtype).eps) ** 0.5 * sizes.max()
            return type(self)(self.indices, features, classes, unit * xp.maximum(sizes, least))

        is_spread = xp.square(image / unit).mean() > _SPREAD * (image / unit * first).mean() ** 2
        return when(is_spread | self.diagonal.all(), measure, self)

    def preconditioner(self, scale: Array, shift: Array) -> Product:
        """An approximate inverse of scale·H·scale + diag(shift)."""
        indices, features, classes, diagonal = self
        root, is_used = xp.where(scale > 0, 1 / scale, 0), diagonal.all()

        def damping() -> Array:
            return xp.square(features.T) @ (shift * root * root)[indices] @ xp.square(classes)

        def precondition(v: Array) -> Array:
            rotated = features.T @ (root * v)[indices] @ classes / sizes
            return root * set_at(v, indices, features @ rotated @ classes.T)

        sizes = diagonal + when(is_used, damping, diagonal)
        return lambda v: when(is_used, lambda: precondition(v), v)


def _probes(shape: tuple[int, ...]) -> int:
    return max(_LEAST_PROBES, _SAMPLES * max(shape) // min(shape))
