"""A ranking as people report it: each number rounded to its error, and names as plain text."""

import math
import numbers
import re
from collections.abc import Iterator

import pandas as pd

from slt_stan.results import printable, with_error

LABELS = {
    "wbic": "WBIC",
    "waic": "WAIC",
    "loo": "LOO",
    "free_energy": "Free energy",
    "sbic": "sBIC",
    "wsbic": "WsBIC",
    "bic": "BIC",
}
_HEADINGS = LABELS | {
    "delta": "Difference",
    "delta_se": "SE of difference",
    "log_bayes_factor": "Log Bayes factor",
    "probability": "Probability",
    "size_probability": "Probability of the size",
    "rlct": "RLCT",
    "log_lik": "Log likelihood",
    "parameters": "Parameters",
    "entropy": "Entropy",
    "smallest_class": "Smallest class",
}
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
}


def bayes_factor(table: pd.DataFrame) -> str:
    """Of the best model over the next, with the range that two MCSE allow."""
    log, error = -table["log_bayes_factor"].iloc[1], table["log_bayes_factor_mcse"].iloc[1]
    low, middle, high = (_exponential(log + sign * 2 * error) for sign in (-1, 0, 1))
    kind = "Fractional Bayes factor" if "fraction" in table.attrs else "Bayes factor"
    best, second = table.index[:2]
    return f"{kind} of {best} over {second}: {middle} (Monte Carlo range {low} to {high})."


def markdown(table: pd.DataFrame) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|#$&~])", r"\\\1", cell)

    heading, *rows = ([escaped(cell) for cell in row] for row in _rows(table))
    rule = ["---", *["---:"] * (len(heading) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, rule, *rows))


def latex(table: pd.DataFrame) -> str:
    """It needs the booktabs package."""
    cells = list(_rows(table))
    heading, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in cells)
    columns = "l" + "r" * (len(cells[0]) - 1)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", heading, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _as_latex(cell: str) -> str:
    """Return the cell escaped, and with its hyphens and quotes kept from joining into others."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", cell.translate(str.maketrans(_LATEX)))


def _rows(table: pd.DataFrame) -> Iterator[list[str]]:
    columns = [
        c for c in table if c in _HEADINGS and (c != "delta" or "log_bayes_factor" not in table)
    ]
    headings = dict(_HEADINGS)
    if fraction := table.attrs.get("fraction"):
        headings["free_energy"] = f"Fractional free energy (b = {fraction:g})"
    yield ["Size" if "parameters" in table else "Model", *(headings[column] for column in columns)]
    for name, row in table.iterrows():
        cells = {c: _cell(row[c], row.get(f"{c}_mcse", 0)) for c in columns}
        if "parameters" in table:  # a table of sizes, in which far fewer digits matter
            cells["probability"] = f"{row['probability']:.3f}"
        yield [" ".join(printable(name).split()), *cells.values()]


def _cell(value: float, error: float) -> str:
    if isinstance(value, numbers.Integral) or math.isnan(value):
        return "" if math.isnan(value) else str(value)
    if 0 < error < 1e-5:  # as for a probability that is 0 or 1 for every purpose
        return "< 0.0001" if 0 <= value < 5e-5 else f"{value:.4f}"
    return with_error(value, error) if error else f"{value + 0:.2f}" if value else "0"


def _exponential(log: float) -> str:
    if not math.isfinite(log):
        return "0" if log < 0 else "inf"
    if abs(log) < math.log(1e5):
        return f"{float(f'{math.exp(log):.3g}'):,g}"
    power, rest = divmod(log / math.log(10), 1)
    return f"{10**rest:.2f}e{power:+.0f}"
