"""A device's whole pass over its samples as one loop, compiled by LLVM for a CPU or an NVIDIA GPU.

XLA splits the derivatives over many loops, which recompute or store the work that they share. A
model with an operation that has no entry in ``rules`` runs through the portable kernel instead.
"""
