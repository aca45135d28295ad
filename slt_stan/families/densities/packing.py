"""The rows of some sequences, in an order in which one call of NumPy takes a step in all of them.

All the first steps come first, then all the second, with the longest sequence first. A long
sequence would need too many calls, so it is cut into pieces, which are packed as if each were one.
"""

import itertools
import math

import numpy as np

from slt_stan.core import Array

# Cutting multiplies some of the work by the number of states. It pays for sequences that are longer
# than the first of these, if fewer than the second run side by side.
_LONGEST_UNCUT, _ENOUGH_SIDE_BY_SIDE = 400, 8


class Packing:
    """Every attribute holds places in the packed order. A piece's number is its first row's place.

    order, places: the rows in the packed order, and each row's place in that.
    times: the rows at each step within the pieces.
    steps: for each time but the first, the rows before it whose pieces go on, and its own.
    links: from the sequences' starts on, the pieces that go on, and those that follow them.
    piece: each row's piece. ends: each piece's last row.
    firsts, lasts: of the sequences.
    earlier, later: the two rows of each transition.
    """

    def __init__(self, rows: int, firsts: Array) -> None:
        """`firsts` are the rows at which sequences begin."""
        lengths = np.diff(firsts, append=rows)
        longest = int(lengths.max())
        is_cut = longest > max(_LONGEST_UNCUT, rows / _ENOUGH_SIDE_BY_SIDE)
        in_sequence = np.arange(rows) - np.repeat(firsts, lengths)
        number, time = np.divmod(in_sequence, math.isqrt(longest) if is_cut else longest)
        starts = np.flatnonzero(time == 0)
        sizes = np.diff(starts, append=rows)

        self.order = np.lexsort((-np.repeat(sizes, sizes), time))
        self.places = places = self.order.argsort()
        edges = np.cumsum([0, *np.bincount(time)]).tolist()
        self.times = list(itertools.starmap(slice, itertools.pairwise(edges)))
        self.steps = [
            (slice(before.start, before.start + now.stop - now.start), now)
            for before, now in itertools.pairwise(self.times)
        ]
        self.piece = np.repeat(places[starts], sizes)[self.order]
        self.ends = places[starts + sizes - 1][places[starts].argsort()]
        following = (starts[number[starts] == k] for k in range(1, number.max() + 1))
        self.links = [(self.piece[places[each - 1]], places[each]) for each in following]
        self.firsts, self.lasts = places[firsts], places[firsts + lengths - 1]
        later = np.flatnonzero(in_sequence)
        self.earlier, self.later = places[later - 1], places[later]
