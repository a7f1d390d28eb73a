"""The device mesh: chains along one axis and samples along the other."""

import contextlib
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from ..._node import cores_for_each_process, usable_cores, visible_cards

CHAINS, DATA = "chains", "data"
EVERYWHERE, BY_STRIP = PartitionSpec(), PartitionSpec(DATA)

_WORTH_A_CORE, _WORTH_AN_ACCELERATOR = 2**20, 2**24
"""With less work than this on a device, the exchange costs more than the split saves."""
_LARGE_BATCH, _CORES_IN_AN_ACCELERATOR = 64, 256
_WORTH_A_MESH_OF_CORES = 2**23
COST_OF_A_PREPARED_NUMBER = 16
"""XLA passes over memory for each, forwards and backwards. The unit is a number of the loop's."""


class Layout(NamedTuple):
    mesh: Mesh
    least_shared: int
    """The smallest batch to share out. With fewer chains each device takes all, and none waits."""
    threads: int = 1
    """How many the compiled loop may use on each device."""
    is_threaded: bool = False
    """Whether it is a ``threaded_layout``, which is chosen only for models that compile."""

    @property
    def cores(self) -> int:
        """How many of a CPU's would be about as fast."""
        if self.mesh.devices.flat[0].platform != "cpu":
            return _CORES_IN_AN_ACCELERATOR * self.mesh.size
        count = self.mesh.size * self.threads
        return min(count, usable_cores()) if jax.process_count() == 1 else count


def offer_all_cores() -> None:
    """Make each core a device, unless JAX has started or the user has chosen a number."""
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            if not jax.distributed.is_initialized():
                jax.config.update("jax_num_cpu_devices", usable_cores())


def all_devices() -> np.ndarray:
    offer_all_cores()
    if (
        jax.default_backend() == "cpu"
        and not jax.config.values["jax_platforms"]
        and visible_cards(os.environ)
    ):
        warnings.warn(
            "This machine has an NVIDIA card that JAX does not see, so the CPU is used. Install "
            "the 'cuda12' extra, or 'cuda13' as the README says, or set JAX_PLATFORMS=cpu.",
            RuntimeWarning,
            stacklevel=2,
        )
    return np.array(jax.devices())


def default_layout(work: int) -> Layout:
    """Split the samples as far as pays, and give the remaining devices to the chains.

    ``work`` is how many numbers are computed for one chain.
    """
    devices, alone = all_devices(), jax.process_count() == 1
    worth = _WORTH_A_CORE if devices[0].platform == "cpu" else _WORTH_AN_ACCELERATOR
    if alone and _LARGE_BATCH * work < 2 * worth:
        devices = devices[:1]
    most = max(jax.process_count(), min(len(devices), work // worth))
    shards = max(n for n in range(1, most + 1) if len(devices) % n == 0)
    # Unlike machines round differently, and only an exchange keeps their samplers in step.
    least_shared = max(2, 2 * worth * shards // work) if alone else 1
    # Joined processes cannot make each core a device, as all would need the same number of them.
    is_short = not alone and devices[0].platform == "cpu"
    threads = max(cores_for_each_process() // jax.local_device_count(), 1) if is_short else 1
    # Copies of a shard stay together, so that a process reads only its own share.
    return Layout(Mesh(devices.reshape(shards, -1), (DATA, CHAINS)), least_shared, threads)


def threaded_layout(work: int, prepared: int) -> Layout | None:
    """One CPU device whose loop uses all cores, if that is better than a device for each core.

    It needs no exchange, and does not repeat the work on parameters alone, which computes
    ``prepared`` numbers. But a mesh shares that work out for a batch, and each core's samples
    stay in its own cache.
    """
    devices = all_devices()
    if devices[0].platform != "cpu" or jax.process_count() > 1 or os.name != "posix":
        return None
    is_light = work < _WORTH_A_MESH_OF_CORES + COST_OF_A_PREPARED_NUMBER * prepared
    if len(devices) > 1 and not is_light:
        return None
    return Layout(Mesh(devices[:1].reshape(1, 1), (DATA, CHAINS)), 1, usable_cores(), True)


def adopt_mesh(mesh: Mesh) -> Mesh:
    """The user's mesh with automatic axes: one named "chains" for chains, the rest for samples."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"mesh is {mesh!r}. Give a jax.sharding.Mesh, such as Mesh(jax.devices(), 'data')."
        )
    if CHAINS not in mesh.axis_names:
        return Mesh(mesh.devices.reshape(1, -1), (CHAINS, DATA))
    # JAX lets two meshes meet only if their devices are in the same order.
    if mesh.axis_names[-1] == CHAINS:
        return Mesh(mesh.devices.reshape(-1, mesh.shape[CHAINS]), (DATA, CHAINS))
    devices = np.moveaxis(mesh.devices, mesh.axis_names.index(CHAINS), 0)
    return Mesh(devices.reshape(len(devices), -1), (CHAINS, DATA))


def is_free(mesh: Mesh) -> bool:
    """Whether it is the default CPU device alone. Samples there are not tied to the device.

    JAX then copies them to wherever a caller's program runs, so that a likelihood which needs only
    one device can still be used within a mesh of the caller's.
    """
    alone = mesh.size == 1 and jax.process_count() == 1
    return alone and mesh.devices.flat[0] == jax.devices()[0] and jax.default_backend() == "cpu"


def own_shard(shards: int) -> Any:
    """This device's place along the data axis, inside ``on_mesh``."""
    return jax.lax.axis_index(DATA) if shards > 1 else 0


def on_mesh(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    return function if is_free(mesh) else on_each_device(function, mesh, inputs, outputs)


def on_each_device(function: Callable[..., Any], mesh: Any, inputs: Any, outputs: Any) -> Any:
    """``shard_map``. JAX 0.11 crashes on an empty argument, so one gets in with a stand-in."""

    def stand_in(x: jax.Array) -> jax.Array:
        return x if x.size else jnp.zeros([max(length, 1) for length in x.shape], x.dtype)

    def emptied(x: jax.Array, given: jax.Array) -> jax.Array:
        return x if given.size else x[tuple(slice(length) for length in given.shape)]

    def call(*given: Any) -> Any:
        def body(*arguments: Any) -> Any:
            return function(*jax.tree.map(emptied, arguments, given))

        # The check of varying axes would refuse loops in a model, and move sums into the scan.
        mapped = jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return mapped(*jax.tree.map(stand_in, given))

    return call


def free_memory(device: jax.Device) -> int | None:
    """Bytes that an accelerator has left, or None where the device does not say."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None
