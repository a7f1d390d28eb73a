"""The device mesh: chains along one axis and samples along the other."""

import contextlib
import os

import jax
import numpy as np
from jax.sharding import Mesh

CHAINS, DATA = "chains", "data"

_SHARD_WORTH_A_DEVICE = {"cpu": 2**10}
_SHARD_WORTH_AN_ACCELERATOR = 2**16
"""With fewer samples than this on a device, the exchange costs more than the split saves."""


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def offer_all_cores() -> None:
    """Make each core a device, unless JAX has started or the user has chosen a number."""
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            if not jax.distributed.is_initialized():
                jax.config.update("jax_num_cpu_devices", usable_cores())


def default_mesh(samples: int) -> Mesh:
    """Split the samples as far as pays, and give the remaining devices to the chains."""
    offer_all_cores()
    devices = np.array(jax.devices())
    worth = _SHARD_WORTH_A_DEVICE.get(devices[0].platform, _SHARD_WORTH_AN_ACCELERATOR)
    if samples < min(_SHARD_WORTH_A_DEVICE.values()) and jax.process_count() == 1:
        devices = devices[:1]
    count = len(devices)
    shards = max(
        n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * worth <= samples)
    )
    return Mesh(devices.reshape(-1, shards), (CHAINS, DATA))


def adopt_mesh(mesh: Mesh) -> Mesh:
    """The user's mesh with automatic axes: one named "chains" for chains, the rest for samples."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"mesh is {mesh!r}. Give a jax.sharding.Mesh, such as Mesh(jax.devices(), 'data')."
        )
    if CHAINS not in mesh.axis_names:
        return Mesh(mesh.devices.reshape(1, -1), (CHAINS, DATA))
    devices = np.moveaxis(mesh.devices, mesh.axis_names.index(CHAINS), 0)
    return Mesh(devices.reshape(len(devices), -1), (CHAINS, DATA))


def free_memory(device: jax.Device) -> int | None:
    """Bytes that an accelerator has left, or None where the device does not say."""
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None
