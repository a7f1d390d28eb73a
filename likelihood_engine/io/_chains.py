"""The text files of other samplers: what their columns are, and which rows are draws."""

import dataclasses
import pathlib
import re
import warnings

import numpy as np
import yaml

from .._files import decode
from ._header import Line
from ._table import Run, Table, optional, renamed

_LONGEST_TITLE = 10
_CHAIN_NUMBER = r"[._]\d+"
_MONTEPYTHON_ROW = re.compile(r"^\d+  +[-+.\deE]+\t", re.MULTILINE)
"""Its weight and minus its log likelihood have spaces between them, and the rest have tabs."""
_COSMOSIS_CHAINS = "emcee", "metropolis", "zeus", "kombine"
_COSMOSIS_NO_DRAWS = "apriori", "fisher", "grid", "gridmax", "list", "maxlike", "snake", "star"
BESIDE_CHAINS = (".paramnames", ".ranges", ".yaml", ".covmat", ".progress", ".checkpoint", ".stats")
"""What Cobaya, GetDist and PolyChord keep in a folder of chains, and holds no samples."""


def with_plain_header(lines: list[Line]) -> tuple[list[Line], str | None]:
    """anesthetic has a row of names, one of labels, and one that names the column of weights."""
    for index, line in enumerate(lines[:_LONGEST_TITLE]):
        if found := re.fullmatch(r'[\w"]*([,;\t]) ?"?weights"?[,;\t" ]*', line.text):
            separator, above = found[1], lines[max(index - 2, 0) : index]
            for header in (x for x in above if x.cells(separator)[1:2] == [""]):
                names = separator.join(["index", "weights", header.text.split(separator, 2)[-1]])
                return [header._replace(text=names), *lines[index + 1 :]], "weights"
    return lines, None


def _cosmosis_settings(comments: list[str]) -> dict[str, str]:
    """CosmoSIS writes these below its names, and after its rows. Other files have none."""
    matches = (re.fullmatch(r"(\w+)=(\S+)\s*", text) for text in comments)
    settings = {match[1]: match[2] for match in matches if match}
    return settings if "sampler" in settings else {}


def without_cosmosis_comments(lines: list[Line]) -> tuple[list[Line], str | None]:
    """The names and the rows, and the sampler, if the file is CosmoSIS's.

    Its comments repeat all of its input files, in which any line could be taken for the names.
    """
    settings = _cosmosis_settings([line.text for line in lines if line.is_comment])
    if not settings or not {"post", "like"} & {*lines[0].text.lower().split()}:
        return lines, None
    rows = [line for line in lines[1:] if not line.is_comment]
    # These two write their posterior again and again as they go, and the last one counts.
    if settings["sampler"] in ("multinest", "polychord") and settings.get("nsample", "").isdigit():
        rows = rows[-int(settings["nsample"]) :]
    return [lines[0], *rows], settings["sampler"]


def as_cosmosis(table: Table, sampler: str, file: pathlib.Path) -> Table:
    if sampler in _COSMOSIS_NO_DRAWS:
        refusal = (
            f"is from CosmoSIS's {sampler} sampler, whose rows are no draws of the posterior. "
            "Give a chain, or a nested sampler's output."
        )
        return dataclasses.replace(table, refusal=refusal)
    if sampler not in _COSMOSIS_CHAINS:
        return dataclasses.replace(table, weights=table.find("weight"))
    column = table.require("post", "like")
    # Only this sampler writes a file for each process.
    root = file.parent / re.sub(r"_\d+\.txt$", "", file.name)
    run = Run(root, None, is_certain=False) if sampler == "metropolis" else None
    return dataclasses.replace(table, run=run, log_density=lambda: table.read([column])[column])


def _is_stan(names: list[str]) -> bool:
    return {"lp__", "accept_stat__"} <= {*names}


def _stan_settings(comments: list[str]) -> dict[str, str]:
    found = (re.match(r"\s*(\w+)\s*=\s*(\w+)", text) for text in comments)
    return {match[1]: match[2].lower() for match in found if match}


def draws_among(
    lines: list[Line], layout: tuple[list[str], str, int], ends_whole: bool, path: object
) -> list[Line]:
    """The rows, less any of Stan's that its comments show to be warm-up, or that was cut short."""
    names, separator, start = layout
    rows = [line for line in lines[start:] if not line.is_comment]
    if not _is_stan(names):
        return rows
    comments = [line for line in lines if line.is_comment]
    settings = _stan_settings([line.text for line in comments])
    warmup = sum(
        row.number < x.number for x in comments if "Adaptation terminated" in x.text for row in rows
    )
    if not warmup and settings.get("save_warmup") in ("1", "true"):
        iterations = int(settings.get("num_warmup", settings.get("warmup", 0)))
        warmup = -(-iterations // int(settings.get("thin", 1)))
    is_cut = len(rows[-1].cells(separator)) < len(names) or (
        lines[-1] is rows[-1] and not ends_whole and bool(settings)
    )
    kept = rows[warmup : len(rows) - is_cut]
    if not kept:
        raise ValueError(f"{path} has no draw after Stan's warm-up. Let that run go on.")
    if left_out := [f"{warmup:,} rows of warm-up"] * bool(warmup) + ["an unfinished row"] * is_cut:
        warnings.warn(f"{path}: {' and '.join(left_out)} are left out.", stacklevel=2)
    return kept


def with_sampler_columns(table: Table, file: pathlib.Path, text: str) -> Table:
    """The chains of Cobaya, GetDist, MontePython and PolyChord begin with each row's weight."""
    name = file.name.removesuffix(".gz")
    if _is_stan(list(table.columns)):
        chain = _stan_settings(re.findall("^#(.*)", text[: 2**14], re.MULTILINE)).get("id")
        root = file.parent / re.sub(r"[._-]\d+\.csv$", "", name)
        return dataclasses.replace(table, run=Run(root, chain, is_certain=False))
    # MultiNest's root may be just a folder, which leaves the name ".txt".
    stem = re.sub(rf"({_CHAIN_NUMBER}|_equal_weights)?\.txt$", "", name)
    root = file.parent / stem
    candidates = file.with_suffix(".paramnames"), file.with_name(f"{stem}.paramnames")
    beside = next((x for x in candidates if x.is_file()), None)
    if list(table.columns)[:2] == ["weight", "minuslogpost"]:
        # Cobaya puts a dot before a chain's number, so planet_1.txt may be a fit of its own.
        is_chain = bool(re.search(r"\.\d+\.txt$", name))
        table = _cooled(
            _with_log_density(table),
            root if is_chain else file.parent / name.removesuffix(".txt"),
        )
    elif beside and "column_0" in table.columns:
        names = optional("getdist.paramnames", "a GetDist chain", file).ParamNames(str(beside))
        table = renamed(table, ["weight", "minuslogpost", *names.list()], f"{beside.name} gives")
        table = _with_log_density(table)
        is_chain = bool(re.search(rf"{_CHAIN_NUMBER}\.txt$", name))
        root = beside.with_suffix("")
    elif "column_0" in table.columns and _MONTEPYTHON_ROW.search(text[: 2**14]):
        table = _with_log_density(table)
        is_chain = bool(re.search(r"__\d+\.txt$", name))
    else:
        return table
    run = Run(root, name if is_chain else None, is_certain=is_chain)
    return dataclasses.replace(table, weights=next(iter(table.columns)), run=run)


def _with_log_density(table: Table) -> Table:
    """Whole weights count a Markov chain's stays. Others are those of a nested sampler."""
    weight, minus = table.read(list(table.columns)[:2]).values()
    is_markov = weight.dtype.kind in "iuf" and (weight == np.round(weight)).all()
    return dataclasses.replace(table, log_density=lambda: -minus) if is_markov else table


def _temperature(table: Table, root: pathlib.Path) -> float:
    if (settings := root.parent / f"{root.name}.updated.yaml").is_file():
        # This loader gives only text, and so builds none of the objects that a file may name.
        samplers = yaml.load(decode(settings.read_bytes()), yaml.BaseLoader).get("sampler", {})
        given = [x.get("temperature") for x in samplers.values() if isinstance(x, dict)]
        if stated := [float(x) for x in given if x not in (None, "", "null")]:
            return stated[0]
    if not {"minuslogprior", "chi2"} <= table.columns.keys():
        return 1.0
    # Of these columns only the first is tempered.
    tempered, prior, chi2 = table.read(["minuslogpost", "minuslogprior", "chi2"]).values()
    with np.errstate(all="ignore"):
        ratios = (prior + chi2 / 2) / tempered
    middle = float(np.nanmedian(ratios))
    return middle if middle > 1.001 and np.mean(abs(ratios / middle - 1) < 1e-3) > 0.9 else 1.0


def _cooled(table: Table, root: pathlib.Path) -> Table:
    """A chain at the temperature T has drawn from the posterior to the power 1 / T."""
    if (temperature := _temperature(table, root)) == 1:
        return table
    weight, tempered = table.read(["weight", "minuslogpost"]).values()
    # Each chain is scaled to its own total, which keeps it in proportion to the run's others.
    cooled = weight * np.exp((temperature - 1) * (tempered.min() - tempered))
    cooled *= weight.sum() / cooled.sum()
    columns = {"weight": lambda: cooled, "minuslogpost": lambda: temperature * tempered}
    return dataclasses.replace(table, columns={**table.columns, **columns})
