"""The rows of a sheet that can be observations: not headers, titles, comments or footnotes."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from slt_stan.dataset import GAP_MARKS, is_spreadsheet_error
from slt_stan.results import InputError
from slt_stan.tables.cells import is_words
from slt_stan.tables.numbers import is_number
from slt_stan.tables.sheet import Row, Sheet, key

_SAMPLE = 200  # rows, which show what the observations hold
_IMPORT_ID = re.compile(r"""\s*\{\s*["']ImportId["']""", re.IGNORECASE)
_UNIT = re.compile(r"\s*(-|\([^\d(][^(]*\)|\[[^\d[][^[]*\])\s*")  # (kg), [m/s2], or a dash for none
_COMMENT = re.compile(r"#+(\s|$)")
_QUALTRICS = ("responseid", "responsetype", "startdate", "recordeddate", "duration(inseconds)")
_SURVEY_MONKEY = ("response", "open-ended response")


class Rows:
    """Yields a sheet's other rows, empty ones too, with their cells in its first header's order."""

    def __init__(self, sheet: Sheet, places: Sequence[int], boxes: Sequence[str]) -> None:
        """`places` are those of the wanted columns, and `boxes` are the tick boxes among them."""
        self._keys = list(map(key, sheet.header.names))
        self._wanted = {self._keys[k] for k in places}
        self._last_wanted = max(places)
        self._titles = [title for title in map(_filled, sheet.titles) if title]
        rows = iter(sheet.rows)
        top = list(itertools.islice(rows, _SAMPLE))
        self._rows = itertools.chain(top, rows)
        self._sample = [cells for _, cells in top if _filled(cells) and not self._has_names(cells)]
        # A name that may also be an answer, as with items A to D or a ticked box, tells nothing.
        self._answers = Counter(key(cell) for cells in self._sample for cell in set(cells))
        names = {name for name in self._keys if name and not is_number(name)}
        self._telling = names - self._answers.keys() - set(map(key, boxes))
        self.skipped: dict[str, list[int]] = {}  # the lines, by what they are

    def __iter__(self) -> Iterator[Row]:
        return self._require_even(self._skip_remarks(self._skip_headers()))

    def list_places(self) -> list[int]:
        """Return the places of all columns. Those that most rows fill come first."""
        filled = Counter(
            k for cells in self._sample for k, cell in enumerate(cells) if cell.strip()
        )
        return sorted(range(len(self._keys)), key=lambda k: 2 * filled[k] <= len(self._sample))

    def _skip(self, what: str, line: int) -> None:
        self.skipped.setdefault(what, []).append(line)

    def _skip_headers(self) -> Iterator[Row | None]:
        """Yield the rows that are no comment and no part of a header, and None at each header."""
        order, is_top = None, True
        for (line, cells), (_, below) in itertools.pairwise(itertools.chain(self._rows, [(0, [])])):
            if self._is_header(cells):
                self._skip("the header again", line)
                order, is_top = self._find_order(line, cells), True
                yield None
            elif cells and cells[0].startswith("#") and self._is_comment(cells):
                self._skip("a comment", line)
            elif is_top and _filled(cells) and self._is_subheading(cells, below):
                self._skip("more of the header, such as questions or units", line)
            else:
                is_top = is_top and not _filled(cells)
                yield line, _reorder(line, cells, *order) if order else cells

    def _skip_remarks(self, rows: Iterable[Row | None]) -> Iterator[Row]:
        """Yield all but the lone texts that end a table: footnotes, or the next one's title."""
        held: list[Row] = []
        for row in itertools.chain(rows, [None]):
            if row is None:
                yield from self._release(held)
            elif self._may_be_remark(row[1]):
                held.append(row)
                continue
            else:
                yield from (*held, row)
            held = []

    def _may_be_remark(self, cells: list[str]) -> bool:
        if sum(map(bool, cells)) > 1 and not self._titles:  # spares most rows the rest
            return False
        filled = _filled(cells)
        is_lone = len(filled) == 1 < len(self._keys) and is_words(cells[0])
        return not filled or is_lone or filled in self._titles

    def _release(self, held: list[Row]) -> Iterator[Row]:
        """Yield a table's last rows, but for texts that stand apart or among numbers."""
        full = [cells for cells in self._sample if not self._may_be_remark(cells)]
        is_apart = bool(full) and not any(is_words(cells[0]) for cells in full)
        for line, cells in held:
            filled = _filled(cells)
            is_short = len(cells) <= self._last_wanted
            is_answer = bool(filled) and any(key(each[0]) == key(filled[0]) for each in full)
            if filled and not is_answer and (is_apart or is_short or filled in self._titles):
                self._skip("a title or a footnote", line)
            else:
                is_apart = is_apart or not filled
                yield line, cells

    def _require_even(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows, which may differ in length only by leaving out text at their ends."""
        width, needed = len(self._keys), self._last_wanted + 1
        first_of_length: dict[int, int] = {}
        for line, cells in rows:
            if "".join(cells).strip():
                first_of_length.setdefault(len(cells), line)
                if len(cells) <= self._last_wanted or _filled(cells[width:]):
                    raise _uneven(line, len(cells), width)
                for place in range(needed, len(cells)):
                    if is_number(cells[place]):
                        needed = place + 1
            yield line, cells
        shortest, longest = min(first_of_length, default=width), max(first_of_length, default=width)
        if shortest < needed or shortest < longest > width:
            odd = longest if longest > width else shortest
            raise _uneven(first_of_length[odd], odd, width)

    def _has_names(self, cells: list[str]) -> bool:
        """Tell whether a row has all the wanted names, or most of the header's in their places."""
        keys = list(map(key, cells))
        in_place = sum(name == cell != "" for name, cell in zip(self._keys, keys, strict=False))
        return self._wanted <= set(keys) or (all(keys) and 2 * in_place > len(self._keys))

    def _is_header(self, cells: list[str]) -> bool:
        if not cells or self._telling.isdisjoint(map(key, cells)):
            return False
        if self._is_in_place(cells) and len(self._wanted & self._telling) > 1:
            return True
        keys = {key(cells[0].lstrip("# ")), *map(key, cells)}
        has_data = any(map(is_number, keys.difference(self._keys)))
        return not has_data and 2 * len(keys & self._telling) > len(self._telling)

    def _is_in_place(self, cells: list[str]) -> bool:
        """Tell whether each wanted column holds its name, whatever a join put in the others."""
        pairs = zip(self._keys, map(key, cells), strict=False)
        named = {name for name, cell in pairs if name == cell}
        return len(cells) == len(self._keys) and self._wanted <= named

    def _find_order(self, line: int, cells: list[str]) -> tuple[list[int], int] | None:
        """Return where the first header's columns stand under this one, and its width, if new."""
        keys = list(map(key, cells))
        if keys[0] not in self._keys:  # NumPy writes its header as a comment
            keys = keys[1:] if keys[0] == "#" else [keys[0].lstrip("# "), *keys[1:]]
        if self._keys in (keys, ["", *keys]) or self._is_in_place(cells):  # R's row names have none
            return None
        for name in sorted(self._wanted):
            if keys.count(name) != 1:
                raise InputError(
                    f"line {line} is another header, with {keys.count(name)} columns called "
                    f"{name!r}. Give the joined tables the same columns."
                )
        return [keys.index(name) if name in keys else -1 for name in self._keys], len(keys)

    def _is_comment(self, cells: list[str]) -> bool:
        """Tell a comment from an id, an answer or a spreadsheet's error that starts with a hash."""
        text, is_whole = cells[0].strip(), len(cells) == len(self._keys)
        if key(text) in GAP_MARKS or (is_whole and is_spreadsheet_error(text)):
            return False
        if not is_whole or len(_filled(cells)) < min(2, len(cells)):
            return not re.match(r"#\d", text)
        hashed = [each for each in self._sample if _COMMENT.match(each[0])]
        are_ids = 2 * len(hashed) > len(self._sample)
        return bool(_COMMENT.match(text)) and not are_ids and self._answers[key(text)] < 2

    def _is_subheading(self, cells: list[str], below: list[str]) -> bool:
        """Tell whether a row holds units, or what Qualtrics or SurveyMonkey add."""
        if any(map(_IMPORT_ID.match, (*cells, *below))):
            return True
        if any(map(is_number, cells)) and cells[0].strip():
            return False
        copies = self._sample.count(cells)  # one under each header
        filled = list(map(key, _filled(cells)))
        new = [cell for cell in filled if self._answers[cell] <= copies or cell == "-"]
        is_units = new == filled and all(map(_UNIT.fullmatch, new))
        is_qualtrics = any(re.sub("[ _]", "", cell) in _QUALTRICS for cell in new)
        is_monkey = not cells[0].strip() and any(cell in _SURVEY_MONKEY for cell in new)
        return (is_units and set(new) != {"-"}) or is_qualtrics or is_monkey


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _reorder(line: int, cells: list[str], places: list[int], width: int) -> list[str]:
    if len(cells) == width:
        return [cells[place] if place >= 0 else "" for place in places]
    if len(_filled(cells)) > 1:
        raise _uneven(line, len(cells), width)
    return cells[:1]


def _uneven(line: int, length: int, width: int) -> InputError:
    remedy = "Give every row all its fields, so that none can slip into another column."
    if length > width:
        remedy = "Quote any number that has a comma in it, and name any column of row names."
    return InputError(f"line {line} has {length} fields, and the header has {width}. {remedy}")
