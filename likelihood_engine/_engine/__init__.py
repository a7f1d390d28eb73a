"""The sharded reduction over samples. It knows sums of weights, not likelihoods.

The names here are all that the layers above may use.
"""

from .compiling import compile_ahead, quick_jit
from .engine import FEW_CHAINS, Engine, Results
from .kernels import KERNELS
from .layout.mesh import CHAINS, DATA, EVERYWHERE, offer_all_cores, on_mesh
from .layout.packing import Packing
from .plan import Placement, Plan
from .reduce.collectives import Reduced
from .reduce.meshes import enter, on_own_mesh
from .reduce.reduction import Placed, in_turns
from .reduce.sums import Sums
from .reduce.transforms import array_function, scalar_function
from .task import Task
from .tiles import RUN, Tiles
from .trace.function import FrozenFunction
from .trace.origins import Origin, origin_of_nan
from .trace.overruns import Lookup, lookups_in
from .trace.rowwise import NotByRow, by_row
from .trace.tracing import (
    Model,
    TracedModel,
    freeze,
    log_sum,
    log_weight_of,
    trace_event_term,
    trace_model,
    trace_scalar,
    trace_selection,
)
from .verify import disagreement
from .weigher import BY_CHAIN, Weigher
