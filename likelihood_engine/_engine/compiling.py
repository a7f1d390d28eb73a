"""How hard XLA works on a program. In a short run that takes longer than the running."""

import concurrent.futures
import os
from collections.abc import Callable
from typing import Any

import jax

_COMPILER = concurrent.futures.ThreadPoolExecutor(2, "likelihood-engine-xla")
_LEVEL = "xla_backend_optimization_level"


def quick_jit(function: Callable[..., Any], effort: int | None = None, **options: Any) -> Any:
    """``jit`` for a program that is only ever called from the host.

    Args:
        effort: At 1, a program whose time is in the compiled loop runs as fast as ever, and
            compiles in two thirds of the time. At 0 it compiles in a third, but XLA's own code is
            some three times slower.
    """
    # JAX 0.10 has two code generators for the CPU. The older one compiles our programs in two
    # thirds of the time, and they run as fast.
    chosen: Any = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    if effort is not None and _LEVEL not in os.environ.get("XLA_FLAGS", ""):
        chosen[_LEVEL] = effort
    return jax.jit(function, compiler_options=chosen or None, **options)


def compile_ahead(program: Any, *arguments: Any) -> concurrent.futures.Future[Any]:
    """Trace a jitted function now, and compile it in another thread. Wait before calling it."""
    return _COMPILER.submit(program.lower(*arguments).compile)


def in_the_background(work: Callable[[], None]) -> concurrent.futures.Future[None]:
    """For tracing and compiling what is needed much later. It must launch nothing on a device."""
    is_x64 = bool(jax.config.values["jax_enable_x64"])

    def in_this_precision() -> None:
        with jax.enable_x64(is_x64), jax.set_mesh(None):
            work()

    return _COMPILER.submit(in_this_precision)
