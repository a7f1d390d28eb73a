"""The per-sample work of a CPU as one vectorised loop, compiled by LLVM.

XLA gives each parameter's derivative a loop of its own on a CPU, and each of those loops
recomputes the work that they share. A model with an operation that is not translated here runs
through the portable kernel instead, with the same results.
"""

from .kernel import NativeKernel

__all__ = ["NativeKernel"]
