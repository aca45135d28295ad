"""How every result is shown: captions, tables and warnings, as text, HTML, Markdown or LaTeX."""

import html
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # so that `slt-stan --help` does not wait for it
    import pandas as pd

_WIDTH = 96  # characters of a line of text
_LATEX_ESCAPES = {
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


def format_number(value: float) -> str:
    """Return two decimals, or two significant digits of a number that those would hide."""
    return f"{value:.2f}" if value == 0 or 0.095 <= abs(value) < math.inf else f"{value:.2g}"


def format_with_error(value: float, error: float) -> str:
    """Return "value ± error", both rounded to two digits of the error."""
    digits = min(max(1 - math.floor(math.log10(error)), 0), 10) if 0 < error < math.inf else 4
    layout = f".{digits}f" if abs(value) < 1e12 else ".2e"
    return f"{value:{layout}} ± {error:{layout}}"


def format_warning(text: str) -> str:
    """Return a warning as a labelled paragraph."""
    return textwrap.fill(f"Warning: {text}", _WIDTH, subsequent_indent="  ")


def format_note(text: str) -> str:
    """Return a note as a labelled paragraph."""
    return textwrap.fill(f"Note: {text}", _WIDTH, subsequent_indent="  ")


def printable(name: object) -> str:
    """Return a name on one line, with a space for each character that XML or TeX cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", str(name))


@dataclass(frozen=True)
class Section:
    """Some paragraphs, and the table that they are the caption of, if there is one."""

    paragraphs: Sequence[str]
    table: "pd.DataFrame | None" = None
    number_format: Callable[[float], str] = format_number
    shows_index: bool = True

    def as_text(self) -> str:
        """Return a line for each paragraph, and then the table in columns."""
        lines = list(self.paragraphs)
        if self.table is not None:
            layout = {"float_format": self.number_format, "index": self.shows_index}
            lines.append(self.table.to_string(na_rep="-", **layout))
        return "\n".join(lines)

    def as_html(self) -> str:
        """Return the paragraphs and the table, with all their text escaped."""
        parts = [f"<p>{html.escape(paragraph)}</p>" for paragraph in self.paragraphs]
        if self.table is not None:
            layout = {"float_format": self.number_format, "index": self.shows_index}
            parts.append(self.table.to_html(na_rep="", **layout))
        return "".join(parts)

    def as_markdown(self) -> str:
        """Return the table alone, with its first column to the left and the others to the right."""
        heading, *rows = self._escape_cells(_escape_markdown)
        rule = ["---", *["---:"] * (len(heading) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (heading, rule, *rows))

    def as_latex(self) -> str:
        """Return the table alone, as a tabular that needs the booktabs package."""
        cells = self._escape_cells(_escape_latex)
        heading, *rows = (" & ".join(row) + r" \\" for row in cells)
        columns = "l" + "r" * (len(cells[0]) - 1)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", heading, r"\midrule", *rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def _escape_cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        """Return the heading and the rows of a table of text, with each cell on one line."""
        assert self.table is not None
        rows = [self.table.columns, *self.table.itertuples(index=False)]
        return [[escape(" ".join(printable(cell).split())) for cell in row] for row in rows]


@dataclass(frozen=True)
class Report:
    """All that a result shows of itself."""

    sections: Sequence[Section]
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()  # what was done for the user, which is no reason for doubt

    def as_text(self, *, with_warnings: bool = True) -> str:
        """Return the sections with a blank line between them, the notes and the warnings."""
        body = "\n\n".join(section.as_text() for section in self.sections)
        warnings = self.warnings if with_warnings else ()
        return "\n".join([body, *map(format_note, self.notes), *map(format_warning, warnings)])

    def as_html(self) -> str:
        """Return HTML in which a notebook leaves dollar signs and backslashes as they are."""
        parts = [section.as_html() for section in self.sections]
        parts += [f"<p>Note: {html.escape(text)}</p>" for text in self.notes]
        parts += [f"<p><b>Warning:</b> {html.escape(text)}</p>" for text in self.warnings]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class Reported:
    """A result that prints as its report, in a terminal and in a notebook."""

    def report(self) -> Report:
        """Return what is shown of this result."""
        raise NotImplementedError

    def without_warnings(self) -> str:
        """Return the text that is printed, short of the warnings."""
        return self.report().as_text(with_warnings=False)

    def __repr__(self) -> str:
        return self.report().as_text()

    def _repr_html_(self) -> str:
        return self.report().as_html()


def _escape_markdown(cell: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#$&~])", r"\\\1", cell)


def _escape_latex(cell: str) -> str:
    """Return the cell escaped, and with its hyphens and quotes kept from joining into others."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", cell.translate(str.maketrans(_LATEX_ESCAPES)))
