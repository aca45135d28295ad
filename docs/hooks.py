"""For `make docs`: brings in the files outside docs/, and lists every public name."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import slt_stan as slt

ROOT = Path(__file__).parent.parent
OUTSIDE = ("CHANGELOG.md", "LICENSE", "notebooks/*.ipynb", ".github/workflows/*.yml")
RESULTS = (
    "free_energies.result.FreeEnergy",
    "free_energies.ladder.Ladder",
    "selection.ranking.Ranking",
    "estimators.Loss",
    "selection.inclusion.Inclusion",
    "selection.sizing.SizeChoice",
    "clustering.result.Clusters",
    "selection.predictors.CovariateEffects",
    "factors.result.Loadings",
    "local.results.LocalCoefficient",
    "local.responses.Influence",
    "local.responses.Susceptibility",
    "studies.design_result.DesignAnalysis",
    "results.Errors",
)


class Arguments(griffe.Extension):
    """Docstrings describe arguments as `name: text`, which becomes a list."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = _with_stars(obj.docstring.value)
            obj.docstring.value = re.sub(r"(?m)^([a-z_]+(?:, [a-z_]+)*): ", r"- `\1`: ", text)


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix().lstrip(".")
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    markdown = re.sub(r"\]\((docs/|\.\./\.?)", "](", _with_stars(markdown))
    return markdown + _reference() if page.file.name == "reference" else markdown


def on_page_content(html, **_):
    """Raise the exponent of E^β. GitHub needs a bar in a table's code escaped; MkDocs does not."""
    return re.sub(r"\^(β|b\b)", r"<sup>\1</sup>", html).replace("\\|", "|")


def _with_stars(text):
    """Markdown would take the text between two mentions of the point w* for italics."""
    return re.sub(r"\bw\*", r"w\\*", text)


def _reference():
    modules = [name for name in slt.__all__ if isinstance(getattr(slt, name), type(slt))]
    homes = {"slt": slt} | {f"slt.{name}": getattr(slt, name) for name in modules}
    lines = []
    for prefix, home in homes.items():
        lines.append(f"## {prefix}")
        for name in (name for name in home.__all__ if name not in modules or home is not slt):
            lines.append(f"::: {getattr(home, name).__module__}.{name}")
    lines.append("## What calls return")
    # Users do not construct these, so their constructors are left out.
    for path in RESULTS:
        lines.append(f"::: slt_stan.{path}\n    options:\n      merge_init_into_class: false")
    return "\n\n" + "\n\n".join(lines)
