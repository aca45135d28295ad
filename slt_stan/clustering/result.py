"""`clusters`, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from slt_stan import dataset
from slt_stan.clustering import aligning, dependence, outcomes, summary
from slt_stan.clustering.summary import COMPONENT, MAXIMUM
from slt_stan.core import Array
from slt_stan.dataset import Data, Dataset
from slt_stan.doubts import Doubts
from slt_stan.draws import row_labels
from slt_stan.draws.fits import Fit
from slt_stan.families.composed import ClassesPosterior
from slt_stan.report import Report, Reported, Section
from slt_stan.results import InputError

_SURE = 0.9  # the least membership at which the report counts an observation as sure
_ZERO_RATIO = 100  # a maximum under the posterior sd divided by this is printed as 0
_FIXED_FROM, _FIXED_BELOW = 0.995, 1e9  # the sizes of number that are printed with two decimals


@dataclass(frozen=True, repr=False, eq=False)
class Clusters(Reported):
    """Components are numbered from 1, the largest first. Rows keep the data's order and labels.

    membership: the posterior probability that each observation came from each component.
    summary: each component's parameters: posterior mean, its MCSE, sd, and a 90% interval. From
        `choose_size`, it also has their maximum-likelihood values.
    weights: how many people each row stands for.
    """

    membership: pd.DataFrame
    summary: pd.DataFrame
    warnings: Doubts
    observed: pd.DataFrame = field(kw_only=True)
    model: str = field(kw_only=True)
    weights: pd.Series = field(kw_only=True)
    _draws: aligning.Aligned = field(kw_only=True)

    @property
    def labels(self) -> pd.Series:
        """Each observation's likeliest component."""
        return self.membership.idxmax(axis=1).rename(COMPONENT)

    @property
    def shares(self) -> pd.Series:
        """Each component's share of the population or, for hidden states, of the series."""
        if "weight" in self.summary.index.unique("parameter"):
            return self.summary["mean"].xs(("weight", ""), level=("parameter", "of"))
        return self.weights @ self.membership / self.weights.sum()

    @property
    def entropy(self) -> float:
        """Relative entropy: 1 if every observation's component is certain, 0 if all are even."""
        return relative_entropy(self.membership.to_numpy(), self.weights.to_numpy())

    @property
    def classification(self) -> pd.DataFrame:
        """A row for each label: its observations' mean probability of each component, and `n`."""
        is_labelled = self.labels.to_numpy() == self.membership.columns.to_numpy()[:, None]
        people = is_labelled * self.weights.to_numpy()
        labels = self.membership.columns.rename("label")
        n = people.sum(axis=1)
        table = pd.DataFrame(people @ self.membership.to_numpy(), labels, self.membership.columns)
        return table.div(n, axis=0).assign(n=n.astype(int))

    def predict(self, data: Data) -> pd.DataFrame:
        """The memberships of new rows, which are given as the fitted ones were.

        The components stay as they are, so the fitted rows get `membership` again.
        """
        new = Dataset.of(data)
        posterior = self._draws.fit.posterior()
        assert isinstance(posterior, ClassesPosterior)
        membership = self._draws.average_membership(posterior.make_density_of(new))
        y = new["y"]
        rows = dataset.row_labels(pd.DataFrame(y) if isinstance(y, Mapping) else y)
        return pd.DataFrame(membership, rows, self.membership.columns)

    def outcome(self, values: Any) -> pd.DataFrame:
        """Each component's mean of an outcome, allowing for uncertain membership.

        The outcome does not change the components, and is taken to be unrelated to the fitted data
        within each. `p_equal` is the p-value of a test that all the means are equal.

        values: a column or a table, with a row for each fitted one, and gaps where it is unknown.
            For words or categories, the means are the shares of each answer.
        """
        self._require_independent_rows("outcome")
        return outcomes.make_table(self._draws, values, self.weights, self.observed.columns)

    def local_dependence(self) -> pd.DataFrame:
        """A test for each pair of items, of whether they are related within the components.

        The model assumes that they are not. The most suspect pair comes first, and `p_adjusted`
        allows for the number of pairs.
        """
        self._require_independent_rows("local_dependence")
        return dependence.make_table(self._draws, self.observed.columns)

    def _require_independent_rows(self, name: str) -> None:
        """Raise if the rows are the steps of a series, which the method `name` cannot take."""
        if self.model == "HiddenMarkov":
            raise InputError(
                f"{name} needs independent rows, and the steps of a series are not. It is for "
                "latent classes and mixtures."
            )

    def report(self) -> Report:
        """Return each component's posterior means, beside any maximum-likelihood values."""
        sure = self.weights.to_numpy() @ (self.membership.max(axis=1) >= _SURE).to_numpy()
        caption = [
            f"Posterior means at size {self.membership.shape[1]}. {sure:.0f} of "
            f"{self.weights.sum():.0f} observations are at least 90% sure of their component."
        ]
        if MAXIMUM in self.summary:
            caption.append(
                "In brackets, the maximum-likelihood solution. That is the one best fit, and the "
                "posterior averages\nover all that fit well, so they differ where the data leave "
                "much open."
            )
        return Report([Section(caption, self._format_means())], self.warnings)

    def _format_means(self) -> pd.DataFrame:
        """Return the means as text, with a row for each parameter and a column per component."""
        cells = self.summary["mean"].map(_format_briefly)
        if MAXIMUM in self.summary:
            # A maximum on the boundary is 0 but for where the optimiser stopped.
            on_boundary = self.summary[MAXIMUM].abs() < self.summary["sd"] / _ZERO_RATIO
            cells += " (" + self.summary[MAXIMUM].map(_format_briefly).mask(on_boundary, "0") + ")"
        order = cells.index.droplevel(COMPONENT).unique()
        return cells.unstack(COMPONENT).loc[order].rename_axis([None, None])


def relative_entropy(membership: Array, counts: Array) -> float:
    """Return the relative entropy of memberships (row, component), or NaN for one component."""
    size = membership.shape[1]
    if size == 1:
        return np.nan
    return float(1 - np.average(entr(membership).sum(axis=1), weights=counts) / np.log(size))


def _format_briefly(value: float) -> str:
    """Return the value with two decimals or, if it is small or huge, two significant digits."""
    return f"{value:.2f}" if _FIXED_FROM <= abs(value) < _FIXED_BELOW else f"{value:#.2g}"


def clusters(fit: Any) -> Clusters:
    """The components of a mixture, latent class or hidden Markov model, with their labels aligned.

    Returns a `Clusters`, with each observation's `.membership` and each component's `.summary`.

    fit: a posterior from `sample`, or a result of `free_energy`.
    """
    return beside_maximum(getattr(fit, "fit", fit), None)


def beside_maximum(fit: Any, maximum: Array | None) -> Clusters:
    """Return a fit's clusters, with any maximum-likelihood values beside the posterior's.

    `maximum` is the position of the maximum likelihood, with its labels in any order.
    """
    view = Fit(fit)
    if view.inv_temp != 1:
        raise InputError(
            f"This fit is at inverse temperature {view.inv_temp:.3g}, where the components are "
            "blurred. Use slt.sample(model, data), or the result of slt.free_energy."
        )
    posterior = view.posterior()
    if not isinstance(posterior, ClassesPosterior):
        raise InputError(
            "clusters takes a fit of NormalMixture, PoissonMixture, LatentClass or HiddenMarkov; "
            f"this is of a {view.tree.attrs['model']}."
        )
    density = posterior.density
    draws, membership = aligning.align(view, posterior)
    if maximum is not None:
        maximum = aligning.match_labels(density, maximum, membership)
    parameters = summary.summarise_parameters(posterior, draws.positions, maximum)
    numbers = pd.RangeIndex(1, density.components + 1, name=COMPONENT)
    (observed,) = view.tree["observed_data"].to_dataset().data_vars.values()
    rows = row_labels.of_fit(view.tree)
    weights = density.rows.weights
    by_row = membership.T[density.rows.of_observation]
    if not weights.all():  # those rows had no part in the fit, and are scored as new ones
        by_row[weights == 0] = draws.average_membership(
            posterior.model.make_density_of_dropped(posterior.data)
        )
    table = pd.DataFrame(by_row, rows, numbers)
    y = observed.to_pandas().set_axis(table.index)
    remedy = "Leave out noise_prior, whose default learns the components' widths."
    if "transformed_mean" in view.tree["posterior"]:
        remedy = "The rounding of a transformed column sets a least width. Pass transform=None."
    of_spread = summary.find_spread_doubts(parameters, table * weights[:, None], y, remedy)
    return Clusters(
        table,
        parameters,
        (*view.warnings, *of_spread),
        observed=y,
        model=view.tree.attrs["model"],
        weights=pd.Series(weights, table.index),
        _draws=draws,
    )
