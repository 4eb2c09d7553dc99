"""One spelling for what the supported releases of JAX spell in several ways."""

import jax
import jax.experimental

RELEASE = jax.__version_info__
AXIS_TYPES = ["Auto", "Explicit"] if RELEASE >= (0, 5, 3) else ["Auto"]
enable_x64 = jax.enable_x64 if RELEASE >= (0, 8) else jax.experimental.enable_x64


def mesh_of(kind):
    """All devices in a row."""
    if RELEASE < (0, 5, 3):
        return jax.sharding.Mesh(jax.devices(), ("d",))
    return jax.sharding.Mesh(jax.devices(), ("d",), axis_types=(jax.sharding.AxisType[kind],))


def set_mesh(mesh):
    if RELEASE < (0, 5, 3):
        return mesh
    return jax.set_mesh(mesh) if RELEASE >= (0, 7, 1) else jax.sharding.use_mesh(mesh)
