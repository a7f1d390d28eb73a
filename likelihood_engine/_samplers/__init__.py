"""Priors, the posterior, and the samplers with their checkpoints."""
