"""What is legal in a program, yet changes what its WBIC or free energy means."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.language import syntax
from slt_stan.language.printer import headline, show
from slt_stan.language.syntax import Body, Expr, Program, Stmt
from slt_stan.language.types import Types
from slt_stan.split.facts import Trait
from slt_stan.split.flow import Effect, Flow
from slt_stan.split.propriety import Improper, improper_parameters
from slt_stan.split.roles import Split


@dataclass(frozen=True)
class Cautions:
    of_any_fit: Doubts
    of_evidence: Doubts
    why_no_evidence: str
    prior_sees_data: bool
    may_jump: bool
    is_discrete: bool
    unreached: tuple[Improper, ...] = ()  # elements that have no prior, if the data make them exist
    latent: tuple[str, ...] = ()  # parameters that are as long as an observed variable
    improper: tuple[Improper, ...] = ()

    def with_limits(self, program: Program, limits: Sequence[Expr]) -> "Cautions":
        """`limits` are bounds of parameters that come from the observed data."""
        derived, notes = program.declared("transformed data"), []
        for name, stmt in program.declared("parameters").items():
            for key, bound in stmt.type.constraints if stmt.type else ():
                if bound in limits:
                    source = (derived[bound.text].exprs if bound.text in derived else ()) or (
                        bound,
                    )
                    notes.append(
                        Doubt(
                            Code.PRIOR_FROM_DATA,
                            f"The prior of {name} is uniform with {show(source[0])} as its {key} "
                            "end, so it is built from the observed data, and is taken as it "
                            "stands. Compare this model only with others that share that prior.",
                        )
                    )
        return dataclasses.replace(
            self,
            of_any_fit=(*self.of_any_fit, *notes),
            of_evidence=(*self.of_evidence, *notes),
            prior_sees_data=self.prior_sees_data or bool(notes),
        )

    def with_latent(self, names: Sequence[str]) -> "Cautions":
        warning = Doubt(
            Code.LATENT_PARAMETERS,
            f"There is a latent parameter for each observation ({', '.join(names)}). WBIC and the "
            "RLCT assume a fixed number of parameters, and WAIC scores only these same "
            "observations. Pass groups= to slt.sample, which integrates it out. slt.loo and the "
            "free energy need no such step.",
        )
        return dataclasses.replace(self, of_any_fit=self.of_any_fit + (warning,) * bool(names))

    def with_improper(self, found: Sequence[Improper]) -> "Cautions":
        if not found:
            return self
        start = f"The prior of {', '.join(map(str, found))} is improper"
        each = "each" if len(found) > 1 else "it"
        warning = Doubt(
            Code.IMPROPER_PRIOR,
            f"{start}. The marginal likelihood that WBIC approximates does not exist, so do not "
            f"compare models by it. Give {each} a proper prior.",
        )
        refusal = (
            f"{start}, so there is no marginal likelihood. Give {each} a proper prior or finite "
            "bounds, or pass fraction=0.1 or the like for the fractional free energy, which allows "
            "flat priors. Models that share it have a Bayes factor, which `select` gives."
        )
        return dataclasses.replace(
            self,
            of_any_fit=(*self.of_any_fit, warning),
            why_no_evidence=refusal,
            improper=(*self.improper, *found),
        )


def examine(program: Program, flow: Flow, split: Split, types: Types) -> Cautions:
    effects, likelihood, prior = split.effects, split.likelihood, split.prior
    parameters = program.declared("parameters")
    improper = improper_parameters(program, flow, effects, prior)
    bounded_by_data = [
        stmt
        for stmt in parameters.values()
        if stmt.type
        and any(
            flow.value(b).sources for key, b in stmt.type.constraints if key in ("lower", "upper")
        )
    ]
    general = _of_transforms(effects, likelihood, types)
    for stmt in likelihood:
        value = effects[stmt].value
        is_plain = value.has(Trait.LIKELIHOOD) and not value.has(Trait.OF_TRANSFORM)
        if is_plain and value.has(Trait.POOLED):
            general.append(
                Doubt(
                    Code.PRIOR_FROM_DATA,
                    f"The likelihood at {stmt.origin} uses a summary of the observed data, which "
                    "acts as a prior built from them. Pass that number as separate data if this is "
                    "meant.",
                )
            )
            break
    why_no_evidence = ""
    if bounded_by_data:
        stmt = bounded_by_data[0]
        why_no_evidence = (
            f"{stmt.origin}: `{headline(stmt)}`\nThe bound of {stmt.text} depends on the observed "
            "data, so the ladder would start from the wrong prior. Declare it with the prior's own "
            "bounds, and let the likelihood be zero beyond the data."
        )
    sees_data = any((effects[stmt].value | effects[stmt].control).sources for stmt in prior) or any(
        flow.value(expr).sources for stmt in parameters.values() for expr in stmt.expressions()
    )
    families = [family for stmt in likelihood for family, _ in stmt.densities()]
    data = program.declared("data")
    are_whole = all(
        (spec := data[name].type) and spec.base == "int"
        for stmt in likelihood
        for name in effects[stmt].value.sources
    )
    is_discrete = are_whole and all(types.is_discrete(family, "int") for family in families)
    # The length of a unit vector is not among its draws, so their gradients say nothing of it.
    is_rough = flow.may_jump or any(
        s.type and s.type.base == "unit_vector" for s in parameters.values()
    )
    return Cautions(
        tuple(general),
        tuple(general),
        why_no_evidence,
        sees_data,
        is_rough,
        is_discrete,
        tuple(each for each in improper if each.may_be_absent),
        tuple(_latent(program, flow, effects, likelihood)),
    ).with_improper([each for each in improper if not each.may_be_absent])


def _latent(
    program: Program, flow: Flow, effects: Mapping[Stmt, Effect], likelihood: Body
) -> list[str]:
    data = program.declared("data")
    observed = {
        name
        for stmt in likelihood
        for name in (effects[stmt].value | effects[stmt].control).sources
    }
    lengths = {spec.shape[0] for name in observed if (spec := data[name].type) and spec.shape}
    counts = {"a size", *(name for length in lengths for name in length.names())}

    def grows_with_n(size: Expr) -> bool:
        value = flow.value(size)
        return value.has(Trait.COUNT) and bool(value.data & counts)

    return [
        name
        for name, stmt in program.declared("parameters").items()
        if stmt.type and any(map(grows_with_n, stmt.type.shape))
    ]


def _of_transforms(effects: Mapping[Stmt, Effect], likelihood: Body, types: Types) -> list[Doubt]:
    has_jacobian = any(
        not effects[stmt].value.has(Trait.DENSITY) or _adds_plain_term(stmt) for stmt in likelihood
    )
    for stmt in likelihood:
        if effects[stmt].value.has(Trait.OF_TRANSFORM) and not has_jacobian:
            names = ", ".join(sorted(effects[stmt].value.sources))
            is_discrete = any(types.is_discrete(family, "int") for family, _ in stmt.densities())
            jacobian = (
                " or, if it is smooth, add its Jacobian (for log y, `target += -sum(log(y));`)"
            )
            return [
                Doubt(
                    Code.TRANSFORMED_RESPONSE,
                    f"The likelihood at {stmt.origin} (`{headline(stmt)}`) is written for a "
                    f"transform of {names}. Compare it only with models of that same "
                    f"transform{'' if is_discrete else jacobian}.",
                )
            ]
    return []


def _adds_plain_term(stmt: Stmt) -> bool:
    expr = stmt.exprs[0]
    if stmt.kind != "target" or expr.kind != "binary" or expr.text not in ("+", "-"):
        return False
    suffixes = syntax.DENSITY_SUFFIXES + syntax.CDF_SUFFIXES
    return any(not any(node.text.endswith(suffixes) for node in side.walk()) for side in expr.args)
