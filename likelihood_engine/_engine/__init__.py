"""The sharded reduction over samples. It knows sums of weights, not likelihoods.

The names here are all that the layers above may use.
"""

from .engine import Engine
from .kernels import KERNELS
from .layout.mesh import CHAINS, DATA, offer_all_cores
from .plan import Placement, Plan, Task
from .reduce.collectives import Reduced
from .reduce.finishing import LogSums
from .reduce.meshes import enter, on_own_mesh
from .reduce.reduction import Placed
from .reduce.transforms import array_function, scalar_function
from .trace.function import Function
from .trace.overruns import Lookup, lookups_in
from .trace.tracing import (
    Model,
    TracedModel,
    freeze,
    trace_event_term,
    trace_model,
    trace_scalar,
    trace_selection,
)

__all__ = [
    "CHAINS",
    "DATA",
    "KERNELS",
    "Engine",
    "Function",
    "LogSums",
    "Lookup",
    "Model",
    "Placed",
    "Placement",
    "Plan",
    "Reduced",
    "Task",
    "TracedModel",
    "array_function",
    "enter",
    "freeze",
    "lookups_in",
    "offer_all_cores",
    "on_own_mesh",
    "scalar_function",
    "trace_event_term",
    "trace_model",
    "trace_scalar",
    "trace_selection",
]
