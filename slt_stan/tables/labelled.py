"""An SPSS or Stata file as a sheet, with the missing values and the labels that it declares."""

from collections.abc import Sequence
from pathlib import Path

from slt_stan.results import InputError
from slt_stan.tables import numbers
from slt_stan.tables.sheet import Header, Sheet, choose_header, find_places, key

SUFFIXES = (".sav", ".zsav", ".dta")


def read(path: Path, wanted: Sequence[str]) -> Sheet:
    """Return the wanted columns as codes. A line is a case's number, as those programs show it."""
    import pyreadstat

    load = pyreadstat.read_dta if path.suffix.lower() == ".dta" else pyreadstat.read_sav
    try:
        header = choose_header([Header(0, load(path, metadataonly=True)[1].column_names)], wanted)
        names = [header.names[k] for k in find_places(header, wanted)]
        frame, declared = load(path, usecols=names)
        with_codes, _ = load(path, usecols=names, user_missing=True)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise InputError(f"it cannot be read as a {path.suffix} file ({error}).") from error
    # A declared code is a gap even in a tick box, where a blank is a no.
    cells = frame.map(numbers.as_text).mask(frame.isna() & with_codes.notna(), "NA")
    labels = {
        key(name): {numbers.as_text(code): label for code, label in by_code.items()}
        for name, by_code in declared.variable_value_labels.items()
    }
    rows = enumerate(map(list, cells.itertuples(index=False)), 1)
    return Sheet(Header(0, list(cells)), [], rows, labels, has_only_cases=True)
