"""Compare what an example prints with what its page shows.

Another machine may draw other random numbers, so an estimate may move by a few of the errors that
are shown with it. A number that is shown with no error must stay, to its last digit.
"""

import itertools
import re

NUMBER = r"-?\d+\.\d+(?:e-?\d+)?"
_ERRORS_APART = 6  # four standard errors of a difference
_BESIDE_MCSE = ("value", "mean", "odds_ratio")  # columns whose error is named just "mcse"


def differences(printed, shown):
    words = itertools.zip_longest(printed.split(), shown.split(), fillvalue="")
    # A format may drop the zeros of 2.000.
    printed = " ".join(f"{a}.0" if a.isdigit() and re.fullmatch(NUMBER, b) else a for a, b in words)
    if re.sub(NUMBER, "#", printed).split() != re.sub(NUMBER, "#", shown).split():
        return [f"other words:\n{printed}"]
    ours = re.findall(NUMBER, printed)
    return [
        f"{found} is not {number} within {room:.2g}"
        for found, (number, room) in zip(ours, _with_room(shown), strict=True)
        if abs(float(found) - float(number)) > room + 10.0 ** -len(number.partition(".")[2])
    ]


def _with_room(text):
    header = []
    for line in text.splitlines():
        words = line.split()
        if any(word.endswith("mcse") for word in words):
            header = words
        row = dict(zip(header[::-1], words[::-1], strict=False))
        names = [*[""] * len(words), *header][-len(words) :] if words else []
        for place, (name, word) in enumerate(zip(names, words, strict=True)):
            for number in re.findall(NUMBER, word):
                if words[place - 1] == "±" or name.endswith("mcse"):
                    yield number, 0.6 * float(number)
                elif words[place + 1 : place + 2] == ["±"]:
                    yield number, _ERRORS_APART * float(re.match(NUMBER, words[place + 2])[0])
                else:
                    error = row.get("mcse" if name in _BESIDE_MCSE else f"{name}_mcse", "0")
                    yield number, _ERRORS_APART * float(error) if re.fullmatch(NUMBER, error) else 0
