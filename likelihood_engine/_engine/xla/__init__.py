"""The kernel in plain JAX: any model, on any device, differentiable to any order."""
