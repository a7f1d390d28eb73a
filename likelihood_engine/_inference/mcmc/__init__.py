"""Markov chains that follow the gradient.

``stages.py`` tells a run from top to bottom, and ``transition.py`` is one iteration on the devices.
NUTS, HMC and flowMC are each a ``Kernel``, which those hold.
"""
