"""What covariates say of the classes: odds ratios, and a Bayes factor for each."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slt_stan import arguments, clustering, progress, router
from slt_stan.catalogue import FAMILY_NAMES
from slt_stan.clustering import aligning
from slt_stan.clustering.summary import COMPONENT, INTERVAL, error_of
from slt_stan.dataset import Dataset
from slt_stan.doubts import Doubt, Doubts
from slt_stan.families import covariates
from slt_stan.families.composed import Composed
from slt_stan.free_energies.result import FreeEnergy
from slt_stan.posterior.base import Posterior
from slt_stan.report import Report, Reported, Section
from slt_stan.results import InputError
from slt_stan.settings import Settings

_OF_FACTORS = "Log Bayes factors for each covariate, given the others. Above 0 favours an effect."


@dataclass(frozen=True, repr=False, eq=False)
class CovariateEffects(Reported):
    """What `covariate_effects` returns: how strongly each covariate predicts the components.

    odds_ratios: for each term and component, by how much one unit multiplies the odds of that
        component against `reference`: the geometric mean, its MCSE, and a 90% interval.
    bayes_factors: for each covariate, of the whole model over the one without it.
    """

    odds_ratios: pd.DataFrame
    bayes_factors: pd.DataFrame
    reference: int
    warnings: Doubts

    def report(self) -> Report:
        """Return the odds ratios, and then the Bayes factors."""
        caption = f"Odds ratios against component {self.reference}, for one unit of each term."
        sections = Section([caption], self.odds_ratios), Section([_OF_FACTORS], self.bayes_factors)
        return Report(sections, self.warnings)


def covariate_effects(
    result: Any, *, reference: int = 1, show_progress: bool = True, **options: Any
) -> CovariateEffects:
    """How the covariates of a latent class model or a mixture predict its components.

    It fits the model again without each covariate in turn.

    result: of `free_energy` or `choose_size`, on data with `covariates`.
    reference: the component against which the odds are taken, as `clusters` numbers them.
    options: those of `free_energy`, such as precision.
    """
    whole = result.results[result.size] if hasattr(result, "results") else result
    is_of_family = isinstance(whole, FreeEnergy) and whole.attrs["model"] in FAMILY_NAMES
    if not is_of_family or "fraction" in whole.attrs:
        raise InputError(
            "covariate_effects takes the result of slt.free_energy or slt.choose_size, for a "
            f"built-in family and with no fraction; got {type(result).__name__}."
        )
    model, data = whole.model_and_data()
    posterior = model.bind(data)
    if not isinstance(model, Composed) or covariates.KEY not in posterior.observations.covariates:
        raise InputError("This model was fitted with no 'covariates' in its data.")
    if model.size == 1:
        raise InputError("With one component, there is nothing for covariates to predict.")
    reference = arguments.whole("reference", reference, 1, model.size)
    if options.get("fraction") or options.get("fit") is not None:
        raise InputError("covariate_effects samples for itself, and takes no fraction or fit.")
    seed = options.pop("seed", None)
    seed = int(whole.attrs["seed"]) if seed is None else seed
    settings = Settings.of(options, seed, for_free_energy=True)
    columns = posterior.observations.coords["covariate_column"]
    with progress.shown(show_progress):
        bayes_factors, doubts = _weigh_covariates(whole, model, data, columns, settings)
    odds_ratios = _compute_odds_ratios(whole, posterior, reference)
    return CovariateEffects(odds_ratios, bayes_factors, reference, (*whole.warnings, *doubts))


def _weigh_covariates(
    whole: FreeEnergy, model: Composed, data: Dataset, columns: Any, settings: Settings
) -> tuple[pd.DataFrame, Doubts]:
    """Fit the model without each covariate. Return the Bayes factors, and any new doubts."""
    rows = []
    doubts: list[Doubt] = []
    with progress.bar("Fitting", len(columns)) as advance:
        seeds = np.random.SeedSequence(settings.seed).generate_state(len(columns)).tolist()
        for place, seed in enumerate(seeds):
            posterior = model.bind(_drop_covariate(data, place))
            reduced = router.route_free_energy(posterior, settings.replace(seed=seed)).run()
            rows.append((reduced.value - whole.value, math.hypot(reduced.mcse, whole.mcse)))
            new = [doubt for doubt in reduced.warnings if doubt not in whole.warnings]
            doubts += [doubt.about(f"Without {columns[place]!r}") for doubt in new]
            advance(1)
    index = pd.Index(columns, name="covariate")
    return pd.DataFrame(rows, index, ["log_bayes_factor", "log_bayes_factor_mcse"]), tuple(doubts)


def _drop_covariate(data: Dataset, place: int) -> Dataset:
    """Return the data without the covariate in this column."""
    frame = covariates.frame_of(data)
    rest = dict(data)
    rest[covariates.KEY] = frame.drop(columns=frame.columns[place])
    if covariates.LEVELS in rest:
        rest[covariates.LEVELS] = [v for k, v in enumerate(rest[covariates.LEVELS]) if k != place]
    if frame.shape[1] == 1:
        del rest[covariates.KEY]
    return Dataset(rest, is_stored=data.is_stored)


def _compute_odds_ratios(whole: FreeEnergy, posterior: Posterior, reference: int) -> pd.DataFrame:
    """Return a row for each term and each component other than the reference."""
    positions = clustering.clusters(whole)._draws.positions
    # (chain, draw, component, term)
    coefficient = aligning.variables(posterior, positions)["coefficient"].values
    log_ratios = coefficient - coefficient[:, :, reference - 1 : reference]
    rows = {}
    for place, term in enumerate(posterior.observations.coords["covariate"]):
        for k in np.delete(np.arange(log_ratios.shape[2]), reference - 1).tolist():
            draws = log_ratios[:, :, k, place]
            with np.errstate(over="ignore"):
                ratio, *interval = np.exp([draws.mean(), *np.quantile(draws, [*INTERVAL.values()])])
            rows[term, k + 1] = ratio, ratio * error_of(draws), *interval
    index = pd.MultiIndex.from_tuples(rows, names=["term", COMPONENT])
    return pd.DataFrame(list(rows.values()), index, ["odds_ratio", "mcse", *INTERVAL])
