"""Populations that start from the result of a relative. Most lie partly or wholly outside it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from numpyro.distributions import Uniform

from .populations import SURVEYS, Range, Survey
from .problem import Problem

_NARROWER = dataclasses.replace(
    SURVEYS["selected"], model=SURVEYS["selected"].model._replace(a=Range(35, 37))
)


def _pair(new: Survey, old: dict[str, Any], **arguments: Any) -> Problem:
    """The earlier survey has the ``old`` fields, and its posterior those arguments."""
    earlier = functools.partial(dataclasses.replace(new, **old).posterior, **arguments)
    return dataclasses.replace(new.problem(), earlier=earlier)


def problems() -> dict[str, Callable[[], Problem]]:
    pair = functools.partial(functools.partial, _pair)
    return {
        "events_added": pair(SURVEYS["selected"], {}, without=range(25)),
        "outlier_replaced": pair(SURVEYS["power_law"], {"outlier": 90.0}),
        "outlier_added": pair(
            dataclasses.replace(SURVEYS["power_law"], outlier=90.0), {}, without=[0]
        ),
        "narrower_prior": pair(_NARROWER, {}, a=Uniform(5, 95)),
        "wider_prior": pair(SURVEYS["selected"], {}, a=Uniform(5, 32)),
        "prior_elsewhere": pair(SURVEYS["normal"], {}, a=Uniform(80, 95)),
        "one_more_parameter": pair(SURVEYS["outliers"], {}, b=0.01),
        "selection_added": pair(SURVEYS["selected"], {"has_selection": False}),
        "limit_added": pair(SURVEYS["cut"], {"max_variance": None}),
        "limit_lifted": pair(SURVEYS["unresolved"], {"max_variance": 0.05}),
        "new_mode_in_the_prior": pair(
            SURVEYS["two_peaks"], {}, a=Uniform(5, 40), b=Uniform(40, 95)
        ),
        "new_small_mode": pair(SURVEYS["small_second_mode"], {"in_second_peak": 0.0}),
        "new_large_mode": pair(SURVEYS["large_second_mode"], {"in_second_peak": 0.0}),
    }
