"""The population likelihood. The layers above use ``Likelihood``, and ``core_of`` one."""

from .anywhere import chosen_sets
from .core import Core, Detail, flat_batch
from .diagnostics import Diagnostics, Summary, added_terms, pointwise
from .likelihood import Likelihood, core_of, standing_in
from .noise import Noise, has_samples, noise_of
from .rates import mark_rate_volume, rate_scale
from .reach import Shortfall, shortfalls
from .subset import TOGETHER, Subset, SubsetProgram
