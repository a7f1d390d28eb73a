"""Markov chains: NUTS, flowMC, the metric that they learn, and the Metropolis moves."""
