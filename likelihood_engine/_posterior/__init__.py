"""The posterior. The layers above use ``Posterior``, ``density_of`` one, and starting points."""

from .density import Density, Survey
from .initial import find_starts, key_numbers
from .posterior import Posterior, density_of
from .prior import Prior

__all__ = ["Density", "Posterior", "Prior", "Survey", "density_of", "find_starts", "key_numbers"]
