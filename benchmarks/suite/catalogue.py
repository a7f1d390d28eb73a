"""Every problem, by its family and its name."""

import pathlib
from collections.abc import Callable

from . import generated, hard, populations, posteriordb
from .problem import Problem


def problems(data: pathlib.Path | None, seed: int) -> dict[str, Callable[[], Problem]]:
    families = {
        "posteriordb": posteriordb.problems(data) if data else {},
        "hard": hard.problems(),
        "populations": populations.problems(),
        "generated": generated.problems(seed),
    }
    return {
        f"{family}/{name}": made
        for family, members in families.items()
        for name, made in members.items()
    }
