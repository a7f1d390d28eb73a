"""The population likelihood. The layers above use ``Likelihood``, and ``core_of`` one."""

from .._engine import RUN
from .anywhere import Populations, Table, chosen_sets, compile_populations
from .components import shares_of_events, shares_of_injections, shares_of_samples
from .core import BATCH, Core, Detail, batch_for, flat_batch
from .diagnostics import Diagnostics, Summary, added_terms, pointwise
from .likelihood import Likelihood, core_of, standing_in
from .noise import Noise, has_samples, noise_of
from .passes import Passes
from .rates import mark_rate_volume, rate_scale
from .reach import Shortfall, shortfalls
from .subset import SUBSET_BATCH, TOGETHER, Subset, SubsetProgram
