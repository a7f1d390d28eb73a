"""The population likelihood. The layers above use ``Likelihood``, and ``core_of`` one."""

from .core import Core, Detail, flat_batch
from .diagnostics import Diagnostics, Summary, added_terms, pointwise
from .likelihood import Likelihood, core_of, standing_in
from .noise import Noise, has_samples, noise_of
from .rates import TOTAL, as_rate_volume
from .subset import TOGETHER, Subset, SubsetProgram
