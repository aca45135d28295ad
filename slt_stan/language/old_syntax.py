"""Today's form of the syntax that Stan removed in version 2.33."""

import re
from collections.abc import Callable

_IGNORED = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"|#[^\n]*', re.DOTALL)
_INSIDE = r"(?:[^\[\];]|\[(?:[^\[\];]|\[[^\[\];]*\])*\])*"
_SIZED = """vector row_vector matrix simplex unit_vector ordered positive_ordered corr_matrix
    cov_matrix cholesky_factor_corr cholesky_factor_cov"""
_CONSTRAINT = r"(?:\s*<[^<>;]*>)?"
_TYPE = rf"(?:int|real)\b{_CONSTRAINT}|(?:{'|'.join(_SIZED.split())}){_CONSTRAINT}\s*\[{_INSIDE}\]"
_ARRAY = re.compile(rf"\b({_TYPE})(\s*)(\w+)\s*\[({_INSIDE})\]")
_ARRAY_ARGUMENT = re.compile(r"\b(int|real|vector|row_vector|matrix)\s*\[([ ,]*)\]")
_CALL = re.compile(r"(~\s*|\breal\s+)?\b(\w+)\s*\(")
_NOW_RESERVED = ("array", "lower", "upper", "offset", "multiplier")
_RENAMED = {
    "fabs": "abs",
    "get_lp": "target",
    "multiply_log": "lmultiply",
    "binomial_coefficient_log": "lchoose",
    "cov_exp_quad": "gp_exp_quad_cov",
    "integrate_ode": "integrate_ode_rk45",
}


def changed_lines(text: str, complaint: Callable[[str], str]) -> dict[int, str]:
    """Return the new text of each line that has old syntax, by line number.

    `complaint` gives what Stan's front end has against a program.
    """
    hidden: list[str] = []

    def hide(match: re.Match[str]) -> str:
        """Return a placeholder for a comment or a string, and keep its text for later."""
        is_comment = match[0].startswith("#") and not match[0].startswith("#include")
        hidden.append(f"//{match[0][1:]}" if is_comment else match[0])
        return "\0"

    code = _IGNORED.sub(hide, text.replace("\0", " "))
    code = _rename_reserved_words(code)
    code = _ARRAY_ARGUMENT.sub(r"array[\2] \1", code)
    code = _ARRAY.sub(lambda m: f"array[{m[4]}] {m[1]}{m[2] or ' '}{m[3]}", code)
    code = _update_calls(_update_assignments(code), complaint)
    restored = iter(hidden)
    new_text = re.sub("\0", lambda _: next(restored), code)
    pairs = zip(text.split("\n"), new_text.split("\n"), strict=False)
    return {k: new.strip() for k, (old, new) in enumerate(pairs, 1) if old != new}


def _rename_reserved_words(code: str) -> str:
    """Return the code with an underscore after each variable whose name is now reserved."""
    for word in _NOW_RESERVED:
        if re.search(rf"(?:\b(?:int|real|vector|matrix)\s|[\]>])\s*{word}\s*[;=,)\[]", code):
            code = re.sub(rf"([<,]\s*{word}\s*=)|\b{word}\b", lambda m: m[1] or f"{m[0]}_", code)
    return code


def _update_assignments(code: str) -> str:
    """Return the code with `=` for each `<-` that assigns.

    Within brackets, or after another assignment, `<-` is "less than minus".
    """
    depth = 0
    is_value = False

    def replace(match: re.Match[str]) -> str:
        """Return the mark's new text, and keep track of where in a statement it stands."""
        nonlocal depth, is_value
        depth += (match[0] in "([") - (match[0] in ")]")
        is_assignment = match[0] == "<-" and not depth and not is_value
        if not depth and match[0] not in "()[]":
            is_value = match[0] not in ";{}"
        return "=" if is_assignment else match[0]

    return re.sub(r"<-|\breturn\b|[()\[\];{}=]", replace, code)


def _update_calls(code: str, complaint: Callable[[str], str]) -> str:
    """Return the code with today's form of each call to a function that Stan has removed."""
    original = code
    for call in reversed(list(_CALL.finditer(code))):
        before, name = call[1] or "", call[2]
        is_old = name in (*_RENAMED, "increment_log_prob", "if_else")
        if "~" in before or not (is_old or name.endswith(("_log", "_cdf"))):
            continue
        if is_old and re.search(rf"\b(real|int|vector|matrix)\s+{name}\s*\(", original):
            continue  # the user's own function
        args, end = _split_arguments(code, call.end())
        has_bar = len(args) > 1 and not before and name.endswith(("_log", "_cdf")) and not is_old
        if name.endswith(("_cdf_log", "_ccdf_log")):
            name = re.sub(r"_(c?cdf)_log$", r"_l\1", name)
        elif name.endswith("_log") and not is_old:
            family = name.removesuffix("_log")
            suffix = _find_density_suffix(family, original, complaint)
            if not suffix:
                continue
            name = family + suffix
        inside = ",".join(args)
        if has_bar and "|" not in args[0]:
            inside = f"{args[0]} |{','.join(args[1:])}"
        new = f"{_RENAMED.get(name, name)}({inside})"
        if name == "increment_log_prob":
            new = f"target += {inside}"
        elif name == "if_else" and len(args) == 3:
            new = "({} ?{} :{})".format(*args)
        code = code[: call.start(2)] + new + code[end:]
    return code


def _find_density_suffix(family: str, code: str, complaint: Callable[[str], str]) -> str:
    """Return the suffix that replaces this family's `_log`, or "" if it is no density."""
    definition = re.search(rf"\breal\s+{family}_log\s*\(\s*(?:array\[[ ,]*\]\s*)?(\w+)", code)
    if definition:
        is_sampled = re.search(rf"~\s*{family}\s*\(", code)
        if not is_sampled:
            return ""
        return "_lpmf" if definition[1] == "int" else "_lpdf"
    for suffix in ("_lpdf", "_lpmf"):
        if "Ill-typed" in complaint(f"model {{ target += {family}{suffix}([[0]] | [[0]]); }}"):
            return suffix
    return ""


def _split_arguments(code: str, start: int) -> tuple[list[str], int]:
    """Return the arguments of the call whose `(` ends at `start`, and where the call ends."""
    depth = 0
    args = []
    for mark in re.compile(r"[()\[\]{},]").finditer(code, start):
        if not depth and mark[0] in ",)":
            args.append(code[start : mark.start()])
            start = mark.end()
            if mark[0] == ")":
                break
        else:
            depth += (mark[0] in "([{") - (mark[0] in ")]}")
    return args, start
