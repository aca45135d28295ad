"""Forms of the beta and gamma priors that stay exact at huge and at tiny shapes.

At a huge shape Stan's density is a difference of huge terms. Its rounding noise then outweighs any
prior, and traps a non-centred chain that leaps there in its warm-up.

At a tiny shape, much of a beta variable's mass lies within 1e-16 of 1. Stan rounds such a value to
1 and rejects it, though its logit is an ordinary number. A gamma variable underflows likewise.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy.special import logit

from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.comparison import Comparison
from slt_stan.engines.protocol import Bound
from slt_stan.engines.source import Source
from slt_stan.language import syntax
from slt_stan.language.syntax import Expr, Stmt, binary, call, name, number
from slt_stan.language.types import Scope, Types
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.program import audit
from slt_stan.results import RunError
from slt_stan.split import distributions, slicing
from slt_stan.split.variates import base_of

# The variable then varies by 3 parts in 100,000, and the noise is about 1e-6 nats.
_LARGEST_SHAPE = Expr("literal", "1e9")
_INVERSE_LINKS = {"beta": "inv_logit", "beta_proportion": "inv_logit", "gamma": "exp"}
_NEAR_ONE, _NEAR_ZERO = 1 - 1e-6, 1e-130  # over a third of the way, in logits, to being rounded
_LOWEST = number(690)  # minus a logarithm: at 0 itself, a likelihood's gradient can be 0/0
_PROBES, _LEAST_PROBES = 6, 2  # any two densities are equal up to a constant at one probe

# A density's family and arguments, and their types' scope -> the expression to put in its place.
_Change = Callable[[str, tuple[Expr, ...], Types, Scope], Expr | None]


def cap_shapes(program: TemperedProgram, parameter: str) -> TemperedProgram:
    """Return the program with a limit on how narrow this parameter's beta or gamma prior gets."""

    def cap(family: str, args: tuple[Expr, ...], types: Types, scope: Scope) -> Expr | None:
        """Return the density with its shape capped and its centre kept."""
        if family not in (*_INVERSE_LINKS, "inv_gamma") or base_of(args[0]) != parameter:
            return None
        amounts = _broadcast(args[1:], types, scope)
        if amounts is None:
            return None
        first, second = amounts
        shape = {"beta": call("fmin", first, second), "beta_proportion": second}.get(family, first)
        excess = call("fmax", binary(shape, "/", _LARGEST_SHAPE), Expr("literal", "1.0"))
        factor = call("inv", excess)
        first = first if family == "beta_proportion" else binary(first, ".*", factor)
        return call(f"{family}_lpdf", args[0], first, binary(second, ".*", factor))

    def rewrite(source: Source) -> Source:
        return source.rewritten(_replace_densities(source.parse(), cap))

    assert program.prior
    whole, prior = rewrite(program.source), rewrite(program.prior)
    if choice.complaint(whole.text) or choice.complaint(prior.text):
        return program
    return dataclasses.replace(program, source=whole, prior=prior)


def find_piled(program: TemperedProgram, bound: Bound, positions: Array) -> dict[str, str]:
    """Return the beta and gamma variables that come close, in these draws, to being rounded.

    Each has the name of its inverse link.
    """
    links = _find_links(program.prior.parse()) if program.prior else {}
    values = bound.outputs(positions) if links else {}

    def is_piled(variable: str) -> bool:
        is_near_one = links[variable] == "inv_logit" and (values[variable] > _NEAR_ONE).any()
        return bool(is_near_one or (values[variable] < _NEAR_ZERO).any())

    return {key: link for key, link in links.items() if key in values and is_piled(key)}


def move_to_link_scale(program: TemperedProgram, parameter: str) -> TemperedProgram | None:
    """Return the same model with this variable's density computed from its logit or logarithm.

    The tails of that are exponential and very long, so it is sampled through a sinh. Return None
    if the program has another form, or if the two densities differ.
    """
    program = cap_shapes(program, parameter)
    assert program.prior
    parsed = program.prior.parse(), program.source.parse()
    statements = syntax.walk([*parsed[0].statements(), *parsed[1].statements()])
    fresh = syntax.Namer(word for stmt in statements for word in (stmt.text, *stmt.reads()))
    names = _find_names(parsed[0], parameter, fresh)
    if names is None:
        return None
    prior, whole = (_write_on_link_scale(each, names) for each in parsed)
    try:
        _measure_constant(program.source, program.source.rewritten(whole), program, names)
        # `~` drops constants, and the prior's normalising constant is known for the old form.
        constant = _measure_constant(program.prior, program.prior.rewritten(prior), program, names)
    except RunError:
        return None
    restore = Stmt("target", "", (Expr("literal", f"{constant:.17e}"),))
    prior = prior.with_blocks({"model": (*prior.block("model"), restore)})
    return dataclasses.replace(
        program,
        source=program.source.rewritten(whole),
        prior=program.prior.rewritten(prior),
        original=None,
    )


@dataclasses.dataclass(frozen=True)
class _Names:
    """The variables of one rewrite on the link scale."""

    variable: str  # the beta or gamma variable
    inverse_link: str
    linked: str  # its logit or logarithm
    sampled: str  # the old parameter: the variable itself, or its non-centred form
    stretched: str  # the new parameter


def _find_links(prior: syntax.Program) -> dict[str, str]:
    """Return the inverse link of each variable that has a beta or a gamma density."""
    return {
        base_of(args[0]): _INVERSE_LINKS[family]
        for stmt in syntax.walk(prior.block("model"))
        for family, args in stmt.densities()
        if family in _INVERSE_LINKS
    }


def _find_names(prior: syntax.Program, variable: str, fresh: syntax.Namer) -> _Names | None:
    """Return the rewrite's names, or None if the variable is not declared in a form it takes."""
    parameters, stretched = prior.find_declarations("parameters"), fresh(f"{variable}_stretched")
    inverse = _find_links(prior)[variable]
    if variable in parameters:
        support = distributions.SUPPORTS["gamma" if inverse == "exp" else "beta"]
        spec = parameters[variable].type
        if not spec or distributions.declared_range(spec) != support:
            return None
        return _Names(variable, inverse, fresh(f"{variable}_linked"), variable, stretched)
    # Once non-centred, it is the inverse link of a variable that starts as a parameter.
    derived = prior.find_declarations("transformed parameters")
    link = derived[variable].exprs if variable in derived else ()
    if not link or link[0].text != inverse or link[0].args[0].text not in derived:
        return None
    start = derived[link[0].args[0].text].exprs
    if not start or start[0].text not in parameters:
        return None
    return _Names(variable, inverse, link[0].args[0].text, start[0].text, stretched)


def _write_on_link_scale(program: syntax.Program, names: _Names) -> syntax.Program:
    """Return the program whose parameter is `names.stretched`, with the variable derived."""
    old = program.find_declarations("parameters")[names.sampled]
    assert old.type
    plain = dataclasses.replace(old, type=old.type.drop_constraints())
    stretched, linked = name(names.stretched), name(names.linked)

    def declare(text: str, *value: Expr) -> Stmt:
        return dataclasses.replace(plain, text=text, exprs=value)

    floored = call("fmax", linked, Expr("prefix", "-", (_LOWEST,)))
    variable = declare(names.variable, call(names.inverse_link, floored))
    front: syntax.Body = (declare(names.sampled, call("sinh", stretched)),)
    if names.sampled == names.variable:
        front = declare(names.linked, call("sinh", stretched)), variable

    def from_linked(family: str, args: tuple[Expr, ...], types: Types, scope: Scope) -> Expr | None:
        """Return a density of the variable as one of its logit or logarithm."""
        if _INVERSE_LINKS.get(family) != names.inverse_link or base_of(args[0]) != names.variable:
            return None
        amounts = _broadcast(args, types, scope)
        if amounts is None:
            return None
        x = amounts[0].transform(syntax.substitute({names.variable: linked}))
        terms = _log_density_of_linked(family, x, *amounts[1:])
        return terms if amounts == args else call("sum", terms)

    program = _replace_densities(program, from_linked)
    log_jacobian = Stmt("target", "", (call("log", call("cosh", stretched)),))
    # Without the statements by which non-centring adds the link's Jacobian.
    derived = [
        variable if stmt.kind == "declare" and stmt.text == names.variable else stmt
        for stmt in program.block("transformed parameters")
        if not (stmt.kind == "assign" and names.linked in stmt.reads())
    ]
    parameters = slicing.replace_statements(
        program.block("parameters"), {old: (declare(names.stretched),)}
    )
    return program.with_blocks(
        {
            "parameters": parameters,
            "transformed parameters": (*front, *derived),
            "model": (log_jacobian, *program.block("model")),
        }
    )


def _log_density_of_linked(family: str, x: Expr, a: Expr, b: Expr) -> Expr:
    """Return the log density of the logit or the logarithm `x`, element by element.

    The link's Jacobian is folded in. Added apart, it would cancel all digits in the tails.
    """
    if family == "gamma":
        power = binary(a, ".*", binary(x, "+", call("log", b)))
        return binary(binary(power, "-", binary(b, ".*", call("exp", x))), "-", call("lgamma", a))
    if family == "beta_proportion":
        a, b = binary(a, ".*", b), binary(binary(number(1), "-", a), ".*", b)
    low = binary(a, ".*", call("log_inv_logit", x))
    high = binary(b, ".*", call("log1m_inv_logit", x))
    return binary(binary(low, "+", high), "-", call("lbeta", a, b))


def _measure_constant(old: Source, new: Source, program: TemperedProgram, names: _Names) -> float:
    """Return the constant by which the old log density exceeds the new, or raise if it is none."""
    data = program.data_at(1.0)
    before, after = audit.bind("stanli", old, data), audit.bind("stanli", new, data)
    positions = audit.draw_positions(_PROBES, before.dimension())
    points = before.constrain(positions)
    sampled = points[names.sampled]
    link = np.log if names.inverse_link == "exp" else logit
    stretched = np.arcsinh(link(sampled) if names.sampled == names.variable else sampled)
    points[names.sampled] = stretched
    points = {names.stretched if k == names.sampled else k: v for k, v in points.items()}
    log_jacobian = np.log(np.cosh(stretched)).reshape(len(positions), -1).sum(axis=1)
    density = before.density(positions)
    expected, actual = density.value + log_jacobian, after.density_of_points(points).value
    kept = np.isfinite(expected)
    comparison = Comparison.of(density).only(kept)
    if kept.sum() < _LEAST_PROBES or comparison.differ(expected, actual, up_to_constant=True):
        raise RunError("On the link scale it is another model.")
    return float(expected[kept][0] - actual[kept][0])


def _replace_densities(program: syntax.Program, change: _Change) -> syntax.Program:
    """Return the program with those densities of its model block replaced that `change` takes.

    A density that is replaced by one of its own family keeps its form, and so its constants.
    """
    types, body = Types(program, choice.complaint), program.block("model")
    scopes, replacements = types.scopes(body), dict[Stmt, syntax.Body]()
    for stmt in syntax.walk(body):

        def replace_call(node: Expr, scope: Scope = scopes[stmt]) -> Expr:
            """Return the node, changed if it is a call of such a density."""
            if node.kind != "call" or not node.text.endswith(syntax.DENSITY_SUFFIXES):
                return node
            family = node.text.rpartition("_")[0]
            new = change(family, node.args, types, scope)
            if new and new.text == f"{family}_lpdf":
                return call(node.text, *new.args)
            return syntax.bracket(new) if new else node

        if stmt.kind == "tilde" and not stmt.bounds:
            new = change(stmt.text, stmt.exprs, types, scopes[stmt])
            if new and new.text == f"{stmt.text}_lpdf":
                replacements[stmt] = (dataclasses.replace(stmt, exprs=new.args),)
            elif new:
                replacements[stmt] = (Stmt("target", "", (new,), origin=stmt.origin),)
        elif stmt.kind in ("target", "assign", "declare"):
            changed = stmt.transform(replace_call)
            if changed.exprs != stmt.exprs:
                replacements[stmt] = (changed,)
    return program.with_blocks({"model": slicing.replace_statements(body, replacements)})


def _broadcast(args: tuple[Expr, ...], types: Types, scope: Scope) -> tuple[Expr, ...] | None:
    """Return the arguments as they are if all are scalars, and otherwise all as vectors."""
    kinds = [types.of(arg, scope) for arg in args]
    if None in kinds:
        return None
    containers = [arg for arg, kind in zip(args, kinds, strict=True) if kind and kind.rank]
    if not containers:
        return args
    size = call("num_elements", containers[0])
    return tuple(
        call("to_vector", arg) if arg in containers else call("rep_vector", arg, size)
        for arg in args
    )
