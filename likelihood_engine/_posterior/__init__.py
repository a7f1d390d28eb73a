"""The posterior. The layers above use ``Posterior``, ``density_of`` one, and starting points."""

from .._engine import compile_ahead, quick_jit
from .blame import blame
from .centring import Amplitudes, Centring, Modes, modes_of
from .density import Density, Evaluation
from .earlier import EarlierDraws, Hint, earlier_draws, shared_names, usable_draws
from .edges import EdgeSearch, hard_edges_near, prior_steps
from .faults import (
    REMEDY,
    fault_among,
    is_faulty,
    require_no_fault_beside,
    require_no_fault_in_the_prior,
)
from .initial import (
    COST_OF_A_FAILURE,
    distance_from_usable,
    find_starts,
    given_starts,
    key_numbers,
    require_usable,
    starts_in_boxes,
)
from .lockstep import in_lockstep
from .maximum import Maximum, maximise
from .observations import Observed
from .points import COORDINATES, from_result, require_proper
from .posterior import (
    Posterior,
    density_of,
    likelihoods_of,
    observed_sites_of,
    plates_of,
    require_agreement_at,
)
from .prior import Prior
from .product import ALONE, by_name
from .sites import Sites
from .surrogate import HELD_OUT, MOST_MISFIT, TRAINING, Surrogate
