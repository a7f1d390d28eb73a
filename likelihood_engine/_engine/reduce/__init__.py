"""Running sums of weights, their merging across devices, and JAX's transformations of them."""
