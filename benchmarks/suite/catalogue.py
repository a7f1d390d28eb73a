"""Every problem, by its family and its name."""

import pathlib
from collections.abc import Callable

from . import generated, hard, large, pairs, populations, posteriordb
from .problem import Problem


def problems(data: pathlib.Path | None, seed: int) -> dict[str, Callable[[], Problem]]:
    families = {
        "posteriordb": posteriordb.problems(data) if data else {},
        "hard": hard.problems(),
        "populations": populations.problems(),
        "pairs": pairs.problems(),
        "generated": generated.problems(seed),
    }
    return {
        f"{family}/{name}": made
        for family, members in families.items()
        for name, made in members.items()
    }


def for_the_ablation(
    data: pathlib.Path | None, gwtc3: pathlib.Path | None
) -> dict[str, Callable[[], Problem]]:
    """Those of the suite, and some larger ones, which are where some mechanisms act."""
    larger = {f"large/{name}": made for name, made in large.problems(gwtc3).items()}
    return problems(data, seed=0) | larger
