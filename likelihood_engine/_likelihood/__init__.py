"""The population likelihood. The layers above use ``Likelihood``, and ``core_of`` one."""

from .core import Core, Detail
from .diagnostics import Diagnostics, Summary, added_terms, pointwise
from .likelihood import Likelihood, core_of
from .rates import TOTAL, as_rate_volume
from .subset import TOGETHER, Subset, SubsetProgram
