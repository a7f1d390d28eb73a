"""The population likelihood. The layers above use ``Likelihood``, and ``core_of`` one."""

from .core import Core
from .diagnostics import Diagnostics, Outline, added_terms, pointwise
from .likelihood import Likelihood, core_of

__all__ = ["Core", "Diagnostics", "Likelihood", "Outline", "added_terms", "core_of", "pointwise"]
