"""The population likelihood. The layers above use ``Likelihood``, and ``core_of`` one."""

from .core import Core
from .diagnostics import Diagnostics
from .likelihood import Likelihood, core_of

__all__ = ["Core", "Diagnostics", "Likelihood", "core_of"]
