"""The choice between the compiled loop and the portable kernel, made once, at the build."""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from .. import _distributed
from .llvm.ir import Unsupported
from .llvm.kernel import CompiledKernel, compile_loop, machine_for
from .llvm.targets.cpu import Cpu
from .reduce.reduction import Kernel, Reducer
from .reduce.sums import Job
from .trace.staging import StagedModel
from .xla.kernel import PortableKernel

KERNELS = ("auto", "compiled", "portable")

Probe = Callable[[CompiledKernel, Job], str | None]
"""How a loop for that job differs from the portable kernel, if it does."""


@dataclasses.dataclass(frozen=True)
class Kernels:
    value: Kernel
    gradient: Kernel
    fallback_reason: str | None
    """Why one of them is the portable kernel, if one is."""


def choose_kernels(reducer: Reducer, job: Job, wanted: str, probe: Probe) -> Kernels:
    """``wanted`` is one of ``KERNELS``, and ``job`` that of the gradient's kernel."""
    portable = PortableKernel()
    if wanted == "portable":
        return Kernels(portable, portable, "as asked")
    value, reason = _agreed(reducer, Job(0), wanted, probe)
    gradient, reason = _agreed(reducer, job, wanted, probe) if value else (None, reason)
    if reason and wanted == "compiled":
        raise ValueError(
            f'kernel="compiled" cannot run this model, because {reason}. Leave kernel at "auto", '
            "which then takes the portable kernel."
        )
    return Kernels(value or portable, gradient or portable, reason)


def fits_a_cpu(model: StagedModel, width: int, job: Job, threads: int) -> bool:
    """Whether the model gets compiled loops there. If not, ``choose_kernels`` says why."""
    machine, dtype = Cpu(threads), np.dtype(jnp.result_type(float))
    try:
        return machine.fallback_reason() is None and all(
            compile_loop(model, width, own, machine, dtype) for own in (Job(0), job)
        )
    except Exception:
        return False


def _agreed(
    reducer: Reducer, job: Job, wanted: str, probe: Probe
) -> tuple[CompiledKernel | None, str | None]:
    """A loop or the reason for none. Processes must run one program, so all or none have one."""
    found = _attempt(reducer, job, wanted, probe)
    reasons = [x for x in _distributed.gather(found if isinstance(found, str) else None) if x]
    return (None, reasons[0]) if reasons or isinstance(found, str) else (found, None)


def _attempt(reducer: Reducer, job: Job, wanted: str, probe: Probe) -> CompiledKernel | str:
    model, width = reducer.model, reducer.planner.width
    if (machine := machine_for(reducer.mesh.local_devices, reducer.threads)) is None:
        return "this is no CPU, and no NVIDIA GPU of compute capability 7.0 or later"
    if (fault := machine.fallback_reason()) is None:
        try:
            kernel = compile_loop(model, width, job, machine, np.dtype(jnp.result_type(float)))
            if not (fault := probe(kernel, job) if machine.needs_probe else None):
                return kernel
        except Unsupported as error:
            return f"the model uses {error}"
        except Exception as error:  # Whatever LLVM or a driver does, there is another kernel.
            fault = f"compiling it failed with {type(error).__name__}: {error}".splitlines()[0]
    if wanted == "auto":
        _warn_once(fault)
    return fault


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(
        f"The compiled loop is not in use, because {fault}. The portable kernel gives the same "
        'results, several times more slowly. kernel="portable" silences this.',
        RuntimeWarning,
        stacklevel=2,
    )
