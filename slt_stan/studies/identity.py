"""What must not change when a study is resumed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from slt_stan import formats
from slt_stan.studies import fingerprints
from slt_stan.studies.design import PROBE, Design

_NO_EFFECT_ON_NUMBERS = ("parallel_chains", "refresh", "show_console", "timeout")
_FINGERPRINTED_VALUES = 1000  # of each variable that the truth simulates


def describe(design: Design, n: int) -> dict[str, Any]:
    """Return a study's identity, as it is stored. `n` is a size to try the truth at."""
    identity: dict[str, Any] = _convert_as_stored(
        {
            "models": {
                name: [type(model).__name__, model.settings()]
                for name, model in design.models.items()
            },
            "truth": _fingerprint_truth(design, n),
            "inv_temps": sorted(map(str, design.inv_temps)),
            "quantities": {
                name: quantity.is_builtin or fingerprints.fingerprint(quantity.measure)
                for name, quantity in design.quantities.items()
            },
            "test_size": design.test_size,
            "seed": design.seed,
            "options": {k: v for k, v in design.options.items() if k not in _NO_EFFECT_ON_NUMBERS},
        }
    )
    return identity


def upgrade(stored: Mapping[str, Any], design: Design) -> dict[str, Any]:
    """Return a stored identity as this version would write it, if it is still that of `design`."""
    models, quantities = dict(stored["models"]), dict(stored["quantities"])
    for name in models.keys() & design.models.keys():
        kind, settings = models[name]
        update = getattr(design.models[name], "updated_settings", dict)
        models[name] = [kind, _convert_as_stored(update(formats.complete_settings(kind, settings)))]
    for name in quantities.keys() & design.quantities.keys():
        measure = design.quantities[name].measure
        if quantities[name] is not True and fingerprints.matches(quantities[name], measure):
            quantities[name] = fingerprints.fingerprint(measure)
    options = {**stored["options"], **formats.find_study_choices(stored)}
    return {**stored, "models": models, "quantities": quantities, "options": options}


def _convert_as_stored(content: Any) -> Any:
    """Return the content as it would be read back from JSON."""
    return json.loads(json.dumps(content, default=lambda value: np.asarray(value).tolist()))


def _fingerprint_truth(design: Design, n: int) -> str:
    """Return a digest of what it simulates, to six digits, as machines may differ in the last."""
    data, true_log_lik = design.simulate(n, 0, PROBE)
    digest = hashlib.sha256()
    for name, values in [*sorted(dict(data).items()), ("", true_log_lik)]:
        cells = np.ravel(np.asarray(values, dtype=object))[:_FINGERPRINTED_VALUES]
        words = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in cells)
        digest.update(" ".join([name, *words]).encode())
    return digest.hexdigest()
