"""A device's whole pass over its samples as one loop, compiled by LLVM for a CPU or an NVIDIA GPU.

XLA splits the derivatives over many loops, which recompute or store the work that they share. A
model with an operation that is not translated here runs through the portable kernel instead, with
the same results.
"""

from .kernel import NativeKernel

__all__ = ["NativeKernel"]
