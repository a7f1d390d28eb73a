"""The choice between the compiled loop and the portable kernel, made once, at the build."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from .. import _distributed
from .llvm.ir import Unsupported
from .llvm.kernel import CompiledKernel, compile_loop, machine_for
from .llvm.targets.cpu import Cpu
from .reduce.reduction import Kernels, Reducer
from .reduce.strategy import Strategy
from .trace.staging import StagedModel
from .xla.kernel import PortableKernel

KERNELS = ("auto", "compiled", "portable")


def choose_kernels(
    reducer: Reducer, strategy: Strategy, wanted: str, verify: Callable[[Reducer], str | None]
) -> Kernels:
    """``wanted`` is one of ``KERNELS``. ``verify`` says what is wrong with loops, if anything."""
    portable = PortableKernel()
    if wanted == "portable":
        return Kernels(portable, portable, "as asked")
    machine = machine_for(reducer.mesh.local_devices, reducer.threads)

    def loop(own: Strategy) -> CompiledKernel:
        if machine is None:
            raise _NoLoop("this is no CPU, and no NVIDIA GPU of compute capability 7.0 or later")
        if fault := machine.fallback_reason():
            raise _Fault(fault)
        dtype = np.dtype(jnp.result_type(float))
        return compile_loop(reducer.model, reducer.planner.width, own, machine, dtype)

    def trial() -> None:
        if fault := verify(dataclasses.replace(reducer, kernels=kernels)):
            raise _Fault(fault)

    value, reason = _agreed(lambda: loop(strategy.for_values), wanted)
    gradient, reason = _agreed(lambda: loop(strategy), wanted) if value else (None, reason)
    kernels = Kernels(_launchable(value) or portable, _launchable(gradient) or portable, reason)
    if value and machine and machine.needs_verifying and (fault := _agreed(trial, wanted)[1]):
        kernels = Kernels(portable, portable, fault)
    if kernels.fallback_reason and wanted == "compiled":
        raise ValueError(
            f'kernel="compiled" cannot run this model, because {kernels.fallback_reason}. Leave '
            'kernel at "auto", which then takes the portable kernel.'
        )
    return kernels


def choose_weight_loop(
    reducer: Reducer, verify: Callable[[CompiledKernel], str | None]
) -> CompiledKernel | None:
    """The loop that gives each sample's own weight, or None where plain JAX must."""
    machine = machine_for(reducer.mesh.local_devices, reducer.threads)
    if machine is None or not isinstance(reducer.kernels.value, CompiledKernel):
        return None

    def loop() -> CompiledKernel:
        dtype = np.dtype(jnp.result_type(float))
        kernel = compile_loop(reducer.model, reducer.planner.width, None, machine, dtype)
        kernel.start_compiling()
        if machine.needs_verifying and (fault := verify(kernel := _launchable(kernel))):
            raise _Fault(fault)
        return kernel

    return _agreed(loop, "auto")[0]


def _launchable(kernel: Any) -> Any:
    """Only this file may say so, as it drops every loop that then fails its verification."""
    return kernel and dataclasses.replace(kernel, may_launch=True)


def fits_a_cpu(model: StagedModel, width: int, strategy: Strategy, threads: int) -> bool:
    """Whether the model gets compiled loops there. If not, ``choose_kernels`` says why."""
    machine, dtype = Cpu(threads), np.dtype(jnp.result_type(float))
    try:
        return machine.fallback_reason() is None and all(
            compile_loop(model, width, own, machine, dtype)
            for own in (strategy.for_values, strategy)
        )
    except Exception:
        return False


class _NoLoop(Exception):
    """None is expected on this machine."""


class _Fault(Exception):
    """One was expected, so the user is warned."""


def _agreed(attempt: Callable[[], Any], wanted: str) -> tuple[Any, str | None]:
    """Its result or else why it failed. Processes run one program, so all succeed or none does."""
    found = reason = None
    try:
        found = attempt()
    except Unsupported as error:
        reason = f"the model uses {error}"
    except _NoLoop as error:
        reason = str(error)
    except Exception as error:  # Whatever LLVM or a driver does, there is another kernel.
        lead = f"compiling it failed with {type(error).__name__}: "
        reason = f"{'' if isinstance(error, _Fault) else lead}{error}".splitlines()[0]
        if wanted == "auto":
            _warn_once(reason)
    reason = next(filter(None, _distributed.gather(reason)), None)
    return None if reason else found, reason


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(
        f"The compiled loop is not in use, because {fault}. The portable kernel gives the same "
        'results, several times more slowly. kernel="portable" silences this.',
        RuntimeWarning,
        stacklevel=2,
    )
