"""A report on the job that it runs in: processes, devices, versions, and whether they work."""

import importlib.metadata
import os
import platform
import socket
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import __version__, _distributed
from .._cluster import launch_of
from .._data import Events
from .._likelihood import Likelihood, core_of
from .._node import usable_cores, visible_cards

_PACKAGES = "jax jaxlib jax-cuda12-plugin jax-cuda13-plugin llvmlite equinox numpyro flowMC numpy"
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "XLA_FLAGS")
_PARAMS = {"mu": 0.3, "sigma": 1.2, "heights": np.linspace(-1, 1, 40)}
_CHAINS, _EVENTS, _TOLERANCE = 16, 64, 1e-9


def _model(p: Any, x: jax.Array) -> jax.Array:
    height = p["heights"][jnp.clip(5 * x + 20, 0, 39).astype(int)]
    return jax.scipy.stats.t.logpdf(x, 3 + jnp.exp(p["mu"] * x), p["mu"], p["sigma"]) + height


def _events(samples: int) -> Events:
    def read(event: int, start: int, stop: int) -> np.ndarray:
        return 3 * np.sin(event + np.arange(start, stop))

    return Events.lazy([samples + 7 * event for event in range(_EVENTS)], read, log_ref_prior=0.0)


@jax.jit
def _step(likelihood: Likelihood, batch: Any) -> Any:
    return jax.vmap(jax.value_and_grad(likelihood))(batch)


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return float(np.median(times[1:]))


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _process() -> dict[str, Any]:
    kinds = [f"{device.id}: {device.device_kind}" for device in jax.local_devices()]
    versions = [f"likelihood-engine {__version__}", f"Python {platform.python_version()}"]
    return {
        "place": f"{socket.gethostname()}, {usable_cores()} cores, devices {', '.join(kinds)}",
        "versions": ", ".join([*versions, *filter(None, map(_version, _PACKAGES.split()))]),
        "variables": " ".join(
            f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ
        ),
        "unseen": jax.default_backend() == "cpu" and visible_cards(os.environ) > 0,
    }


def _kernels() -> list[tuple[bool, str]]:
    """Each process tests each of its devices by itself."""
    mesh = Mesh(np.array(jax.devices()), "chains")
    with warnings.catch_warnings(action="ignore"):
        built = Likelihood(_model, _events(300), _PARAMS, mesh=mesh)
    if built.kernel != "compiled":
        return [(False, repr(built).splitlines()[-1].strip())]
    fault = core_of(built).disagreement([_PARAMS])
    agrees = f"the compiled loop agrees with plain JAX on {jax.local_device_count()} device(s)"
    faults = enumerate(_distributed.gather(fault and fault[0]))
    return [(not found, f"process {index}: {found or agrees}") for index, found in faults]


def _collective() -> tuple[bool, str]:
    mesh = Mesh(np.array(jax.devices()), "all")
    total = jax.jit(
        jax.shard_map(
            lambda x: jax.lax.psum(x, "all"),
            mesh=mesh,
            in_specs=PartitionSpec("all"),
            out_specs=PartitionSpec(),
        )
    )
    ones = jax.make_array_from_callback(
        (mesh.size,), NamedSharding(mesh, PartitionSpec("all")), lambda _: np.ones(1)
    )
    microseconds = 1e6 * _seconds(lambda: total(ones), 50)
    return bool(
        np.asarray(total(ones))[0] == mesh.size
    ), f"a sum over all {mesh.size} device(s) takes {microseconds:.0f} us"


def _scaling(batch: Any) -> list[tuple[bool, str]]:
    """Every process must have a device in a mesh, so the least is one for each."""
    devices = np.array(sorted(jax.devices(), key=lambda x: x.process_index)).reshape(
        jax.process_count(), -1
    )
    samples = (4000 if jax.default_backend() == "cpu" else 100_000) * jax.process_count()
    found: list[tuple[int, float, float]] = []
    for each in sorted({1, -(-devices.shape[1] // 2), devices.shape[1]}):
        mesh = Mesh(devices[:, :each].ravel(), "data")
        with warnings.catch_warnings(action="ignore"):
            inputs = (
                Likelihood(_model, _events(samples), _PARAMS, mesh=mesh),
                _distributed.replicate(batch, mesh),
            )
        value = float(np.asarray(_step(*inputs)[0])[0])
        found.append((mesh.size, _seconds(lambda inputs=inputs: _step(*inputs), 5), value))  # type: ignore[misc]
    return [
        (
            abs(value / found[0][2] - 1) < _TOLERANCE,
            f"{size} device(s): {1e3 * seconds:.3g} ms for {_CHAINS} gradients, "
            f"a speed-up of {found[0][1] / seconds:.2f}",
        )
        for size, seconds, value in found
    ]


def examine() -> tuple[list[str], bool]:
    """The report's lines, and whether all is well."""
    launch, processes = launch_of(os.environ), _distributed.gather(_process())
    lines = [
        f"{len(processes)} process(es)"
        + (f" under {launch.launcher}" if launch else "")
        + f" on {platform.platform()}"
    ]
    lines += [
        f"process {i}: {x['place']} {x['variables']}".strip() for i, x in enumerate(processes)
    ]
    lines += dict.fromkeys(x["versions"] for x in processes)
    findings = [
        (
            len({x["versions"] for x in processes}) == 1,
            "all processes should have the same versions",
        )
    ]
    if any(x["unseen"] for x in processes):
        findings.append(
            (
                False,
                "there is an NVIDIA card that JAX does not see: "
                "install the 'cuda12' extra, or 'cuda13' as the README says",
            )
        )
    batch = jax.tree.map(lambda x: np.multiply.outer(np.linspace(1, 1.1, _CHAINS), x), _PARAMS)
    findings += [*_kernels(), _collective(), *_scaling(batch)]
    lines += [f"{'OK' if is_well else 'FAULT':<7}{message}" for is_well, message in findings]
    return lines, all(is_well for is_well, _ in findings)
