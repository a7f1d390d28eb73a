"""What the runs add up to."""

import numpy as np
import pandas as pd

from .runs import RIVALS


def report(rows: list[dict]) -> str:
    """The table, and then each run that is not right and silent."""
    columns = ["error", "is_right", "is_wrong", "has_right_evidence", "warnings", "misses"]
    runs = pd.DataFrame([dict.fromkeys([*columns, "effective", "seconds"]) | row for row in rows])
    runs["family"] = runs["problem"].str.partition("/")[0]
    for column in ("error", "is_right", "is_wrong", "warnings"):
        runs[f"has {column}"] = [bool(value) and value == value for value in runs[column]]
    ours = runs[~runs["sampler"].isin(RIVALS)]
    lines = [
        "| problems | runs | crashed | wrong, unwarned | right | right, but warned of | seconds |",
        "|---" * 7 + "|",
        *(_line(family, part) for family, part in [*ours.groupby("family"), ("all", ours)]),
        "",
        *_beside_numpyro(ours, runs[runs["sampler"].str.startswith("numpyro")]),
        *_beside_nautilus(ours, runs[runs["sampler"] == "nautilus"]),
        "",
    ]
    for row in sorted(rows, key=lambda row: (row["problem"], row["seed"])):
        notes = [row["error"]] if "error" in row else row["misses"] + row["warnings"]
        if notes and row["sampler"] not in RIVALS:
            shown = " | ".join(note[:110] for note in notes)
            lines.append(f"{row['problem']} {row['sampler']} {row['seed']}: {shown}")
    return "\n".join(lines)


def _line(family: str, runs: pd.DataFrame) -> str:
    is_right, is_warned = runs["has is_right"], runs["has warnings"]
    cells = [
        family,
        len(runs),
        runs["has error"].sum(),
        (runs["has is_wrong"] & ~is_warned).sum(),
        f"{is_right.mean():.1%}",
        f"{is_warned[is_right].mean():.1%}",
        f"{runs['seconds'].sum():.0f}",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def _log_rates(runs: pd.DataFrame) -> pd.Series:
    """Of the least effective draws a second, for each problem and sampler."""
    finished = runs[~runs["has error"]]
    rates = np.log((finished["effective"] / finished["seconds"]).astype(float))
    return rates.groupby([finished["problem"], finished["sampler"]]).mean()


def _beside_numpyro(ours: pd.DataFrame, theirs: pd.DataFrame) -> list[str]:
    if theirs.empty:
        return []
    # Where NumPyro is wrong its few effective draws would only flatter the ratio.
    best = _log_rates(theirs[theirs["has is_right"]]).groupby("problem").max()
    ratios = np.exp(_log_rates(ours).groupby("problem").mean() - best).dropna()
    return [
        f"Least effective draws a second, over NumPyro's better mass matrix, on {len(ratios)} "
        f"problems that it gets right: {np.exp(np.log(ratios).mean()):.2f} as a geometric "
        f"mean, {ratios.median():.2f} as a median, {ratios.max():.2f} at best, on "
        f"{ratios.idxmax()}, and {ratios.min():.2f} at worst, on {ratios.idxmin()}."
    ]


def _beside_nautilus(ours: pd.DataFrame, theirs: pd.DataFrame) -> list[str]:
    if theirs.empty:
        return []
    pairs = ours.merge(theirs, on=["problem", "seed"], suffixes=(" here", " there"))
    here, there = (
        pairs[f"has_right_evidence {where}"].eq(True).sum() for where in ("here", "there")
    )
    ratios = np.log((pairs["seconds there"] / pairs["seconds here"]).astype(float))
    return [
        f"Of {len(pairs)} evidences, {here} are right, and {there} of nautilus', which takes "
        f"{np.exp(ratios.mean()):.1f} times as long as a geometric mean. "
        f"{pairs['has error there'].sum()} of its runs failed or were stopped."
    ]
