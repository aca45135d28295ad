"""Rows below the header that are text too: comments, and headings of surveys and joined files."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from slt_stan.cli.cells import is_number
from slt_stan.cli.records import Row, Sheet, key
from slt_stan.dataset import GAP_MARKS, is_spreadsheet_error
from slt_stan.results import InputError

_SAMPLE = 200  # rows, which show what an observation looks like
_IMPORT_ID = re.compile(r"""\s*\{\s*["']ImportId["']""", re.IGNORECASE)
_UNIT = re.compile(r"\s*(-|\([^\d(][^(]*\)|\[[^\d[][^[]*\])\s*")  # (kg), [m/s2], or a dash for none
_COMMENT = re.compile(r"#+(\s|$)")
_QUALTRICS = ("responseid", "responsetype", "startdate", "recordeddate", "duration(inseconds)")
_SURVEY_MONKEY = ("response", "open-ended response")


class Headings:
    """Yields a sheet's other rows, with their cells in the order of its first header."""

    def __init__(
        self,
        path: Path,
        sheet: Sheet,
        used: Sequence[str],
        ids: Sequence[str],
        boxes: Sequence[str],
    ) -> None:
        """`used` are the columns that the model gets, and `boxes` those of them that are ticked."""
        self._path, self._wanted, self._ids = path, set(map(key, used)), set(map(key, ids))
        self._keys = list(map(key, sheet.header.names))
        self._titles = [title for cells in sheet.titles if (title := _filled(cells))]
        rows = iter(sheet.rows)
        sample = list(itertools.islice(rows, _SAMPLE))
        self._rows = itertools.chain(sample, rows)
        filled = [cells for _, cells in sample if _filled(cells)]
        plain = [not self._resembles(cells) for cells in filled]
        answers = {key(cell) for cells in itertools.compress(filled, plain) for cell in cells}
        # A row right below a header may be part of it, and so vouches for no answer.
        later = (filled[k] for k in range(1, len(filled)) if plain[k - 1])
        self._later_answers = {key(cell) for cells in later for cell in cells} - {"-"}
        # A name that may also be an answer, as with items A to D or a ticked box, shows nothing.
        self._telling = {k for k in self._keys if k and not is_number(k)} - answers
        self._telling -= set(map(key, boxes))
        # A quick look for any of these spares most rows the full comparison.
        self._spellings = self._telling | {
            name.casefold() for name in sheet.header.names if key(name) in self._telling
        }
        hashed = Counter(c[0] for c in filled if _COMMENT.match(c[0]) and self._is_full(c))
        self._has_comments = 2 * hashed.total() <= len(filled)  # or ids such as # 1
        self._hashed_answers = {cell for cell, count in hashed.items() if count > 1}
        self._passed: dict[str, list[int]] = {}

    def notes(self) -> list[str]:
        return [
            f"Passed over line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:10]))}"
            f"{'…' * (len(lines) > 10)}: {reason}."
            for reason, lines in self._passed.items()
        ]

    def __iter__(self) -> Iterator[Row]:
        held: list[Row] = []  # rows of one cell, which may be the next export's titles
        order, is_top = None, True
        for (line, cells), (_, below) in itertools.pairwise(itertools.chain(self._rows, [(0, [])])):
            if self._is_header(cells):
                self._pass("a title", [row[0] for row in held if _filled(row[1])])
                self._pass("the header again", [line])
                held, order, is_top = [], self._order(line, cells), True
                continue
            if cells and cells[0].startswith("#") and self._is_comment(cells):
                self._pass("a comment", [line])
                continue
            if order:
                cells = self._reordered(line, cells, *order)
            if is_top and _filled(cells) and (is_top := self._is_subheading(cells, below)):
                self._pass("more of the header, such as questions or units", [line])
                continue
            if self._titles and self._may_be_title(cells, held):
                held.append((line, cells))
                continue
            if held:
                yield from held
                held = []
            yield line, cells
        yield from held

    def _pass(self, reason: str, lines: list[int]) -> None:
        if lines:
            self._passed.setdefault(reason, []).extend(lines)

    def _is_full(self, cells: list[str]) -> bool:
        return len(cells) == len(self._keys) and len(_filled(cells)) >= min(2, len(cells))

    def _is_comment(self, cells: list[str]) -> bool:
        """A hash may also begin an id, an answer such as "#1 choice", or a spreadsheet's error."""
        text = cells[0].strip()
        if not self._has_comments or text in self._hashed_answers or key(text) in GAP_MARKS:
            return False
        if is_spreadsheet_error(text) and len(cells) == len(self._keys):
            return False
        return bool(re.match(_COMMENT if self._is_full(cells) else r"#(?!\d)", text))

    def _resembles(self, cells: list[str]) -> bool:
        keys = list(map(key, cells))
        in_place = sum(name == cell != "" for name, cell in zip(self._keys, keys, strict=False))
        return self._wanted <= set(keys) or (all(keys) and 2 * in_place > len(self._keys))

    def _is_header(self, cells: list[str]) -> bool:
        if self._spellings.isdisjoint(map(str.casefold, map(str.strip, cells))):
            return False
        if self._is_in_place(cells) and len(self._wanted & self._telling) > 1:
            return True
        keys = {key(cells[0].lstrip("# ")), *map(key, cells)} if cells else set()
        has_data = any(map(is_number, keys.difference(self._keys)))
        return not has_data and 2 * len(keys & self._telling) > len(self._telling)

    def _is_in_place(self, cells: list[str]) -> bool:
        """Whether each wanted column holds its name, whatever a join put in the others."""
        return len(cells) == len(self._keys) and all(
            name not in self._wanted or name == key(cell)
            for name, cell in zip(self._keys, cells, strict=True)
        )

    def _is_subheading(self, cells: list[str], below: list[str]) -> bool:
        """Qualtrics adds the questions and, in CSV files, their ids. SurveyMonkey adds options,
        and instruments add units."""
        if any(map(_IMPORT_ID.match, (*cells, *below))):
            return True
        if any(map(is_number, cells)) and cells[0].strip():
            return False
        new = [key(cell) for cell in _filled(cells) if key(cell) not in self._later_answers]
        is_units = len(new) == len(_filled(cells)) and all(map(_UNIT.fullmatch, new))
        is_qualtrics = any(re.sub("[ _]", "", cell) in _QUALTRICS for cell in new)
        is_monkey = not cells[0].strip() and any(cell in _SURVEY_MONKEY for cell in new)
        return is_units or is_qualtrics or is_monkey

    def _may_be_title(self, cells: list[str], held: list[Row]) -> bool:
        filled = _filled(cells)
        if not filled or filled in self._titles:
            return bool(filled or held)
        is_lone = len(filled) == 1 < len(self._keys) - 1 and cells[0] and not is_number(cells[0])
        return bool(is_lone) and sum(bool(_filled(own)) for _, own in held) < len(self._titles)

    def _order(self, line: int, cells: list[str]) -> tuple[list[int], int] | None:
        """Where the first header's columns stand under this one, and its width; or nothing new."""
        keys = list(map(key, cells))
        if keys[0] not in self._keys:  # NumPy writes its header as a comment
            keys = keys[1:] if keys[0] == "#" else [keys[0].lstrip("# "), *keys[1:]]
        # R gives its column of row names no header.
        is_same = self._keys in (keys, ["", *keys])
        if is_same or (self._is_in_place(cells) and not self._ids & set(keys)):
            return None
        for name in sorted(self._wanted | self._ids):
            if keys.count(name) != 1:
                raise InputError(
                    f"{self._path}, line {line} is another header, with {keys.count(name)} columns "
                    f"called {name!r}. Give the joined tables the same columns."
                )
        return [keys.index(name) if name in keys else -1 for name in self._keys], len(keys)

    def _reordered(self, line: int, cells: list[str], places: list[int], width: int) -> list[str]:
        if len(cells) == width:
            return [cells[place] if place >= 0 else "" for place in places]
        if len(_filled(cells)) > 1:
            raise InputError(
                f"{self._path}, line {line} has {len(cells)} fields, and the header above it has "
                f"{width}. Give every row all its fields."
            )
        return cells[:1]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]
