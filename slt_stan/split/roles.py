"""Decide which statements are likelihood and which are prior, or refuse to guess."""

from collections.abc import Mapping
from dataclasses import dataclass

from slt_stan.language import syntax
from slt_stan.language.printer import headline
from slt_stan.language.syntax import Body, Program, Stmt
from slt_stan.results import InputError
from slt_stan.split import facts
from slt_stan.split.facts import Trait
from slt_stan.split.flow import Effect, Flow

LIKELIHOOD, PRIOR = "likelihood", "prior"

_EITHER = "Say which it is, with likelihood=[{line}] or prior=[{line}]."
_MIXED = (
    "It seems to mix prior and likelihood in one expression. Write them as two statements. If all "
    "of it is likelihood, pass likelihood=[{line}]; if your program computes the pointwise log "
    "likelihood, name that variable with log_lik=."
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
_SILENT = (
    "It never mentions the observed data, yet may belong to the likelihood, as a censoring, "
    f"truncation, missing-data or normalising term does. {_EITHER}"
)


def refusal(stmt: Stmt, reason: str) -> InputError:
    line = stmt.origin.line if stmt.origin else 0
    return InputError(f"{stmt.origin}: `{headline(stmt)}`\n{reason.format(line=line)}")


@dataclass(frozen=True)
class Split:
    likelihood: Body  # statements that add to the target, in the program's order
    prior: Body
    effects: Mapping[Stmt, Effect]


def summarise(flow: Flow) -> dict[Stmt, Effect]:
    """Each statement's effect over all the times that it runs."""
    return {
        stmt: Effect(
            facts.joined(*(effect.value for effect in effects)),
            facts.joined(*(effect.control for effect in effects)),
            any(effect.per_observation for effect in effects),
            all(effect.movable for effect in effects),
        )
        for stmt, effects in flow.effects.items()
    }


def split(program: Program, flow: Flow, forced: Mapping[int, str]) -> Split:
    """`forced` gives the roles that the user chose, by line of the canonical text."""
    effects = summarise(flow)
    for stmt in syntax.walk([*program.block("transformed parameters"), *program.block("model")]):
        _refuse_target_call(stmt, program)
    parents = dict(syntax.walk_with_parents(program.block("model")))
    terms = [stmt for stmt in effects if stmt.kind != "call"]
    chosen = {
        s: forced[s.origin.canonical_line]
        for s in terms
        if s.origin and s.origin.canonical_line in forced
    }
    roles = {stmt: chosen.get(stmt) or _role(stmt, effects[stmt]) for stmt in terms}
    likelihood = tuple(stmt for stmt in terms if roles[stmt] == LIKELIHOOD)
    if not likelihood:
        raise InputError(
            "No likelihood found: no statement of the model block gives a density that depends "
            "on the observed variables. Check observed=, or name the statements with "
            "likelihood=[line]."
        )
    for stmt in likelihood:
        if not effects[stmt].movable:
            raise refusal(
                stmt,
                "This likelihood is inside an _lp function that cannot be unfolded into the "
                "model block. Call it there as a void function with no early return, or make it "
                "an _lpdf.",
            )
    by_hand = any(
        not effects[stmt].value.has(Trait.DENSITY) and effects[stmt].value.parameters
        for stmt in likelihood
    )
    found = Split(likelihood, tuple(stmt for stmt in terms if roles[stmt] == PRIOR), effects)
    for stmt in (stmt for stmt in found.prior if stmt not in chosen):
        if _may_complete_likelihood(stmt, effects[stmt], parents.get(stmt, ()), by_hand):
            raise refusal(stmt, _SILENT)
        if _is_stray(stmt, found, flow):
            raise refusal(stmt, _SILENT)
        if _imputes_censored_values(stmt, likelihood, program, flow):
            raise refusal(stmt, f"These bounded values look like censored observations. {_EITHER}")
    return found


def _role(stmt: Stmt, effect: Effect) -> str:
    value, control = effect.value, effect.control
    if value.has(Trait.OF_MIXED) or (value.priors and value.has(Trait.LIKELIHOOD)):
        raise refusal(stmt, _MIXED)
    if value.has(Trait.OF_OTHER_DATA):
        raise refusal(stmt, _UNLISTED)
    if not value.sources and not control.sources:
        if not value.priors and value.has(Trait.TAIL | Trait.OF_CONSTANT):
            raise refusal(stmt, _SILENT)
        return PRIOR
    if value.priors or value.has(Trait.OF_CENTRED):
        raise refusal(stmt, _FROM_DATA)
    if value.sources and value.loose and not control.sources:
        raise refusal(stmt, _MIXED)
    only_summaries = not value.observed and not control.observed
    if only_summaries and value.parameters and not value.has(Trait.LIKELIHOOD | Trait.OF_CONSTANT):
        raise refusal(stmt, f"It depends on the observed data only through summaries. {_EITHER}")
    return LIKELIHOOD


def _may_complete_likelihood(stmt: Stmt, effect: Effect, parents: Body, by_hand: bool) -> bool:
    """For a term with no density of a parameter: a Jacobian, or a piece of the likelihood?"""
    value = effect.value
    if value.priors or (value.has(Trait.DENSITY) and not value.parameters):
        return False
    repeated = any(
        parent.kind in ("for", "while") and parent.text not in stmt.reads() for parent in parents
    )
    counts_data = value.has(Trait.COUNT) or bool(value.parameters and value.data)
    return by_hand or repeated or counts_data or effect.per_observation


def _is_stray(stmt: Stmt, found: Split, flow: Flow) -> bool:
    """A formula in the likelihood's parameters that is neither a Jacobian nor their only prior."""
    value = found.effects[stmt].value
    used = facts.joined(*(found.effects[other].value for other in found.likelihood)).parameters
    if value.priors or not value.parameters or not value.parameters <= used:
        return False
    with_density = False
    for other in found.prior:
        with_density |= bool(found.effects[other].value.priors & value.parameters)
        for _, (variate, *_) in other.densities():
            base = next(syntax.assigned_names(variate), "")
            is_plain = variate.kind in ("name", "index") and base in flow.value(variate).parameters
            if not is_plain and flow.value(variate, flow.ever).parameters & value.parameters:
                return False
    return with_density or len(value.parameters) > 1


def _imputes_censored_values(stmt: Stmt, likelihood: Body, program: Program, flow: Flow) -> bool:
    """Bounded parameters that are given the observations' own distribution."""

    def parameters(*exprs: syntax.Expr) -> facts.Names:
        return facts.joined(*(flow.value(expr, flow.ever) for expr in exprs)).parameters

    declared = program.declared("parameters")
    for family, (variate, *arguments) in stmt.densities():
        bounds = [
            bound
            for name in parameters(variate)
            if (spec := declared[name].type)
            for key, bound in spec.constraints
            if key in ("lower", "upper")
        ]
        if not bounds or not (shared := parameters(*arguments)):
            continue
        by_data = any(flow.value(bound).data for bound in bounds)
        for other, exprs in (density for term in likelihood for density in term.densities()):
            used = parameters(*exprs)
            if other == family and (by_data or (shared <= used and not parameters(variate) & used)):
                return True
    return False


def _refuse_target_call(stmt: Stmt, program: Program) -> None:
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
