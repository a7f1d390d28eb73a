"""The sharded reduction over samples. It knows sums of weights, not likelihoods.

The names here are all that the layers above may use.
"""

from .engine import Engine, Placement, Plan
from .kernels import KERNELS
from .layout.mesh import CHAINS, DATA, offer_all_cores, usable_cores
from .reduce.collectives import Reduced
from .reduce.meshes import enter, on_own_mesh
from .reduce.reduction import Placed
from .reduce.transforms import array_function, scalar_function
from .trace.function import Function
from .trace.tracing import Model, TracedModel, freeze, trace_model, trace_scalar

__all__ = [
    "CHAINS",
    "DATA",
    "KERNELS",
    "Engine",
    "Function",
    "Model",
    "Placed",
    "Placement",
    "Plan",
    "Reduced",
    "TracedModel",
    "array_function",
    "enter",
    "freeze",
    "offer_all_cores",
    "on_own_mesh",
    "scalar_function",
    "trace_model",
    "trace_scalar",
    "usable_cores",
]
