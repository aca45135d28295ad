"""Decide which statements are likelihood and which are prior, or refuse to guess."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from slt_stan.language import syntax
from slt_stan.language.printer import headline
from slt_stan.language.syntax import Body, Expr, Program, Stmt
from slt_stan.results import InputError
from slt_stan.split import facts
from slt_stan.split.facts import Trait
from slt_stan.split.flow import Effect, Flow

LIKELIHOOD = "likelihood"
PRIOR = "prior"

_EITHER = "Say which it is, with likelihood=[{line}] or prior=[{line}]."
_MIXED = (
    "It seems to mix prior and likelihood in one expression. Write them as two statements. If all "
    "of it is likelihood, pass likelihood=[{line}]; if your program computes the pointwise log "
    "likelihood, name that variable with log_lik=."
)
_PENALISED = (
    "It adds a term of the parameters alone to a density that is whole without it. If that is a "
    "penalty, make it a statement of its own and name that with prior=. If it is part of the "
    "likelihood, pass likelihood=[{line}]."
)
_WITH_MISSING = (
    "It seems to mix prior and likelihood in one variate, which holds both observed values and "
    "parameters. Give the observed entries and the others a statement each. If all of it is "
    "likelihood, pass likelihood=[{line}]."
)
_HIDDEN = (
    "This likelihood is inside an _lp function that cannot be unfolded into the model block. Call "
    "it there as a void function with no early return, or make it an _lpdf."
)
_HIDDEN_JACOBIAN = (
    "This Jacobian depends on the observed data, so it is part of the likelihood, and it cannot be "
    "moved out of its function. Add it to the target in the model block instead."
)
_FROM_DATA = (
    "This looks like a prior built from the observed data, which would count them twice. Give its "
    "hyperparameters as separate data. To keep it as it is, pass prior=[{line}]; if it is in truth "
    "the likelihood, pass likelihood=[{line}]."
)
_UNLISTED = (
    "This is a density of data that are not listed as observed. If they are observations, add them "
    "to observed=. Otherwise pass likelihood=[{line}] or prior=[{line}]."
)
_SUMMARIES = f"It depends on the observed data only through summaries. {_EITHER}"
_SILENT = (
    "It never mentions the observed data, yet may belong to the likelihood, as a censoring, "
    f"truncation, missing-data or normalising term does. {_EITHER}"
)


class Unsettled(InputError):
    """The refusal to guess at the statements on these `lines` of the canonical text."""

    lines: frozenset[int] = frozenset()


def refusal(stmt: Stmt, reason: str) -> InputError:
    """Return an error that quotes the statement, with its line in place of `{line}` in `reason`."""
    line = stmt.origin.selector if stmt.origin else 0
    return InputError(f"{stmt.origin}: `{headline(stmt)}`\n{reason.format(line=line)}")


@dataclass(frozen=True)
class Split:
    """The likelihood's statements and the prior's, with the effect of each."""

    likelihood: Body  # statements that add to the target, in the program's order
    prior: Body
    effects: Mapping[Stmt, Effect]


def summarise(flow: Flow) -> dict[Stmt, Effect]:
    """Return each statement's effect over all the times that it runs."""
    return {
        stmt: Effect(
            facts.of_any(*(effect.value for effect in effects)),
            facts.of_any(*(effect.control for effect in effects)),
            any(effect.per_observation for effect in effects),
            all(effect.movable for effect in effects),
        )
        for stmt, effects in flow.effects.items()
    }


def data_limits(program: Program, observed: Collection[str]) -> list[Expr]:
    """Return the summaries of the observed that bound a parameter and end its uniform prior too.

    min(Y) does so in brms. The prior is then plainly meant to be built from the data.
    """
    flow = Flow(program, observed)
    limits: list[Expr] = []
    declared = program.find_declarations("parameters")
    for stmt in syntax.walk(program.statements(*syntax.DENSITY_BLOCKS)):
        for family, (variate, *ends) in stmt.densities():
            spec = declared[variate.text].type if variate.text in declared else None
            if not spec or family != "uniform":
                continue
            bounds = [bound for _, bound in spec.constraints]
            limits += [end for end in ends if end in bounds and flow.value(end).summarised]
    return limits


def split(
    program: Program,
    observed: Collection[str],
    flow: Flow,
    forced: Mapping[int, str],
    settled: Mapping[Stmt, str],
    *,
    is_wary: bool = True,
) -> Split:
    """Return the split, or raise if a statement is in doubt or there is no likelihood.

    `forced` gives the roles that the user chose, by line of the canonical text, and `settled` those
    that an earlier rewrite has fixed. A stored fit's program is not `is_wary`: it must keep the
    split that it was sampled with.
    """
    for stmt in syntax.walk(program.statements(*syntax.DENSITY_BLOCKS)):
        _refuse_target_call(stmt, program)
    judge = _Judge(program, observed, flow, is_wary)
    chosen = {
        s: forced[s.origin.canonical_line]
        for s in judge.terms
        if s.origin and s.origin.canonical_line in forced
    }
    roles, doubts = judge.decide(chosen | dict(settled))
    if doubts:
        texts = dict.fromkeys(str(refusal(stmt, why)) for stmt, why in doubts.items())
        count = f"{len(texts)} statements are in doubt.\n\n" if len(texts) > 1 else ""
        error = Unsettled(count + "\n\n".join(texts))
        error.lines = frozenset(stmt.origin.canonical_line for stmt in doubts if stmt.origin)
        raise error
    if not roles.likelihood:
        raise InputError(
            "No likelihood found: no statement of the model block gives a density that depends "
            "on the observed variables. Check observed=, or name the statements with "
            "likelihood=[line]."
        )
    return roles


class _Judge:
    """The judge of each statement. A verdict is LIKELIHOOD, PRIOR, or the reason for doubt."""

    def __init__(
        self, program: Program, observed: Collection[str], flow: Flow, is_wary: bool
    ) -> None:
        self._program = program
        self._observed = observed
        self._flow = flow
        self._is_wary = is_wary
        self._effects = summarise(flow)
        self._parents = dict(syntax.walk_with_parents(program.block("model")))
        self.terms = [stmt for stmt in self._effects if stmt.kind != "call"]

    def decide(self, chosen: Mapping[Stmt, str]) -> tuple[Split, dict[Stmt, str]]:
        """Return the split, and the reason for each doubt. `chosen` holds the given roles."""
        verdicts = {stmt: chosen.get(stmt) or self._judge_alone(stmt) for stmt in self.terms}

        def split_so_far() -> Split:
            """Return the split by the verdicts as they stand."""
            likelihood, prior = (
                tuple(stmt for stmt in self.terms if verdicts[stmt] == role)
                for role in (LIKELIHOOD, PRIOR)
            )
            return Split(likelihood, prior, self._effects)

        tentative = split_so_far()
        for stmt in self.terms:
            if stmt not in chosen:
                verdicts[stmt] = self._reconsider(stmt, verdicts[stmt], tentative)
            if verdicts[stmt] == LIKELIHOOD and not self._effects[stmt].movable:
                verdicts[stmt] = _HIDDEN_JACOBIAN if stmt.is_jacobian else _HIDDEN
        doubts = {stmt: why for stmt, why in verdicts.items() if why not in (LIKELIHOOD, PRIOR)}
        return split_so_far(), doubts

    def _reconsider(self, stmt: Stmt, verdict: str, tentative: Split) -> str:
        """Return a statement's verdict in the light of the first verdicts on all the others."""
        if verdict == PRIOR and not (stmt.is_jacobian or self._measures_a_predictor(stmt)):
            return self._judge_beside_others(stmt, tentative)
        if verdict == _SUMMARIES:
            others = [self._effects[other] for other in self.terms if other is not stmt]
            is_alone = not any((effect.value | effect.control).sources for effect in others)
            return LIKELIHOOD if is_alone or self._is_jacobian_of_data(stmt, tentative) else verdict
        return verdict

    def _judge_alone(self, stmt: Stmt) -> str:
        """Return the verdict on a statement, without regard to the others' verdicts."""
        value = self._effects[stmt].value
        control = self._effects[stmt].control
        if stmt.is_jacobian:
            return LIKELIHOOD if self._is_wary and (value | control).sources else PRIOR
        if value.sources or control.sources:
            sized = self._with_sizes_given[stmt]
            if sized.value.priors and not (sized.value | sized.control).sources:
                self._effects[stmt] = sized
                return PRIOR
        if value.has(Trait.OF_MIXED):
            return _WITH_MISSING
        if value.priors and value.has(Trait.LIKELIHOOD):
            return _MIXED
        if value.has(Trait.OF_OTHER_DATA):
            return PRIOR if self._measures_a_predictor(stmt) else _UNLISTED
        if not value.sources and not control.sources:
            is_silent = not value.priors and value.has(Trait.TAIL | Trait.OF_CONSTANT)
            return _SILENT if is_silent else PRIOR
        if value.priors or value.has(Trait.OF_CENTRED):
            return _FROM_DATA
        if value.sources and value.loose and not control.sources:
            return _MIXED
        may_complete = control.sources or value.has(Trait.OF_TRANSFORM)
        penalty = Trait.SQUARED if may_complete else Trait.SQUARED | Trait.BARE
        if self._is_wary and value.has(Trait.NORMALISED) and value.has(penalty):
            return _PENALISED
        only_summaries = not value.observed and not control.observed
        is_density = value.has(Trait.LIKELIHOOD | Trait.OF_CONSTANT)
        return _SUMMARIES if only_summaries and value.parameters and not is_density else LIKELIHOOD

    def _judge_beside_others(self, stmt: Stmt, tentative: Split) -> str:
        """Return the verdict on a statement that looks like a prior when taken alone."""
        effect = self._effects[stmt]
        if self._is_wary and not effect.value.parameters and not effect.value.has(Trait.DENSITY):
            data = effect.value.data - self._flow.counts - {"a size"}
            if data and not data & self._facts_of(tentative.prior, but=stmt).data:
                if data <= self._facts_of_variates(tentative.likelihood).data:
                    return LIKELIHOOD  # the Jacobian of scaling by known standard errors
                if data & self._facts_of(tentative.likelihood).data or any(
                    map(self._is_as_long, data)
                ):
                    return _SILENT
        if self._is_wary and self._is_residual_of_other_data(stmt, tentative):
            return _UNLISTED
        others = (
            self._effects[other].value
            for other in tentative.likelihood
            if not self._is_jacobian_of_data(other, tentative)
        )
        by_hand = any(not value.has(Trait.DENSITY) and value.parameters for value in others)
        if _may_complete_likelihood(stmt, effect, self._parents.get(stmt, ()), by_hand):
            return _SILENT
        if _is_stray(stmt, tentative, self._flow):
            return _SILENT
        if _imputes_censored_values(stmt, tentative.likelihood, self._program, self._flow):
            return f"These bounded values look like censored observations. {_EITHER}"
        return PRIOR

    def _measures_a_predictor(self, stmt: Stmt) -> bool:
        """Tell whether it gives data a known error around latent values, as brms's `me()` does.

        There is one latent value for each observation, and the observed depend on them. The model
        is then conditional on those data.
        """
        densities = [args for _, args in stmt.densities()]
        if len(densities) != 1 or len(densities[0]) != 3 or self._effects[stmt].value.sources:
            return False
        measured, latent, error = (self._flow.value(arg, self._flow.ever) for arg in densities[0])
        of_observed = (effect.value for effect in self._effects.values() if effect.value.sources)
        used = facts.of_any(*of_observed).parameters
        is_latent = latent.parameters & self._flow.indexed_like_data & used
        return bool(is_latent and measured.data and not (measured | error).parameters)

    def _is_residual_of_other_data(self, stmt: Stmt, tentative: Split) -> bool:
        """Tell whether it is like `measured - true ~ normal(0, s)`, a density of unlisted data.

        `b - b0 ~ normal(0, s)` is not, if it is b's only prior.
        """
        variates = self._facts_of_variates([stmt])
        data = variates.offsets - self._flow.counts - {"a size"}
        has_other_prior = variates.parameters <= self._facts_of(tentative.prior, but=stmt).priors
        return bool(data) and (has_other_prior or any(map(self._is_as_long, data)))

    def _is_jacobian_of_data(self, stmt: Stmt, tentative: Split) -> bool:
        """Tell whether it is a transform's parameters times data summaries, as Box and Cox's is."""
        shaping = self._facts_of_variates(tentative.likelihood).parameters
        if stmt.kind != "target" or not self._effects[stmt].value.parameters <= shaping:
            return False
        factors = (self._flow.value(part, self._flow.ever) for part in _factors(stmt.exprs[0]))
        return self._facts_of(tentative.likelihood).has(Trait.OF_TRANSFORM) and not any(
            factor.parameters and factor.sources for factor in factors
        )

    def _is_as_long(self, data: str) -> bool:
        """Tell whether a size of this data variable involves the number of observations."""
        spec = self._program.find_declarations("data")[data].type
        return bool(spec and any(size.names() & self._flow.counts for size in spec.shape))

    def _facts_of(self, statements: Collection[Stmt], but: Stmt | None = None) -> facts.Facts:
        """Return the joined facts of what the statements add, leaving out `but`."""
        return facts.of_any(*(self._effects[s].value for s in statements if s is not but))

    def _facts_of_variates(self, statements: Collection[Stmt]) -> facts.Facts:
        """Return the joined facts of the variates of the statements' densities."""
        variates = (args[0] for stmt in statements for _, args in stmt.densities())
        return facts.of_any(*(self._flow.value(variate, self._flow.ever) for variate in variates))

    @functools.cached_property
    def _with_sizes_given(self) -> dict[Stmt, Effect]:
        """The effects when the parameters' sizes are taken as given.

        The number of categories may be read off the data, as max(y), and yet be no datum.
        """
        specs = filter(
            None, (s.type for s in self._program.find_declarations("parameters").values())
        )
        sizes = {
            part
            for spec in specs
            for size in spec.shape
            for part in _factors(size)
            if part.kind != "literal"
        }
        return summarise(Flow(self._program, self._observed, {*sizes, *self._flow.sizes}))


def _factors(expr: Expr) -> Iterator[Expr]:
    """Yield what is left when sums and products are taken apart."""
    if expr.kind in ("group", "prefix") or (expr.kind == "binary" and expr.text in "+-*/"):
        for arg in expr.args:
            yield from _factors(arg)
    else:
        yield expr


def _may_complete_likelihood(stmt: Stmt, effect: Effect, parents: Body, by_hand: bool) -> bool:
    """Tell whether a term with no density of a parameter may be likelihood, and not a Jacobian.

    `by_hand` says that some of the likelihood is written as a formula, with no density function.
    """
    value = effect.value
    if value.priors or (value.has(Trait.DENSITY) and not value.parameters):
        return False
    repeated = any(
        parent.kind in ("for", "while") and parent.text not in stmt.reads() for parent in parents
    )
    counts_data = value.has(Trait.COUNT) or bool(value.parameters and value.data)
    return by_hand or repeated or counts_data or effect.per_observation


def _is_stray(stmt: Stmt, tentative: Split, flow: Flow) -> bool:
    """Tell whether it is a formula in the likelihood's parameters with no plain purpose.

    Such a formula is neither a Jacobian nor their only prior.
    """
    value = tentative.effects[stmt].value
    used = facts.of_any(
        *(tentative.effects[other].value for other in tentative.likelihood)
    ).parameters
    if value.priors or not value.parameters or not value.parameters <= used:
        return False
    with_density = False
    for other in tentative.prior:
        with_density |= bool(tentative.effects[other].value.priors & value.parameters)
        for _, (variate, *_) in other.densities():
            base = next(syntax.assigned_names(variate), "")
            is_plain = variate.kind in ("name", "index") and base in flow.value(variate).parameters
            if not is_plain and flow.parameters(variate) & value.parameters:
                return False
    return with_density or len(value.parameters) > 1


def _imputes_censored_values(stmt: Stmt, likelihood: Body, program: Program, flow: Flow) -> bool:
    """Tell whether it gives bounded parameters the observations' own distribution."""

    def parameters(*exprs: syntax.Expr) -> facts.Names:
        """Return the parameters that the expressions depend on."""
        return facts.of_any(*(flow.value(expr, flow.ever) for expr in exprs)).parameters

    declared = program.find_declarations("parameters")
    for family, (variate, *arguments) in stmt.densities():
        imputed = parameters(variate)
        specs = filter(None, (declared[name].type for name in imputed))
        bounds = [bound for spec in specs for _, bound in spec.bounds]
        if not bounds:
            continue
        shared = parameters(*arguments)
        if not shared:
            continue
        if imputed & parameters(*_find_prior_arguments(program, likelihood)):
            continue  # it is another prior's scale or centre
        by_data = any(flow.value(bound).data for bound in bounds)
        for other, exprs in (density for term in likelihood for density in term.densities()):
            used = parameters(*exprs)
            if other == family and (by_data or (shared <= used and not imputed & used)):
                return True
    return False


def _find_prior_arguments(program: Program, likelihood: Body) -> Iterator[Expr]:
    """Yield the arguments, but not the variates, of the densities outside the likelihood."""
    for stmt in syntax.walk(program.statements(*syntax.DENSITY_BLOCKS)):
        if stmt not in likelihood:
            for _, args in stmt.densities():
                yield from args[1:]


def _refuse_target_call(stmt: Stmt, program: Program) -> None:
    """Raise if the statement calls `target()`, itself or in an `_lp` function, except to print."""
    if stmt.kind == "call" and stmt.exprs[0].text == "print":
        return
    inside = [
        inner
        for name in stmt.calls()
        if name.endswith("_lp")
        for function in program.definitions(name)
        for inner in syntax.walk(function.body or ())
    ]
    for culprit in [stmt, *inside]:
        if "target" in culprit.calls():
            raise refusal(
                culprit,
                "target() is the running sum of prior and likelihood, and tempering would change "
                "it. Keep the terms that you need in a variable of your own.",
            )
