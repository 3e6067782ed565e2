"""Every choice that depends on where a program runs.

Each follows the platform that the program is lowered for, and the mesh that its arrays are on.
None asks the host, whose devices may be idle or of another kind.
"""

import math
from typing import Any

import jax


def is_sharded(*trees: Any) -> bool:
    """Whether the compiler may split one of these arrays over several devices."""
    return _devices(trees) > 1


def _devices(tree: Any) -> int:
    """The size of the arrays' mesh, but for the axes that `shard_map` has taken apart."""
    meshes = [
        jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)
    ]
    return max(
        math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        for mesh in (*meshes, jax.sharding.get_abstract_mesh())
    )
