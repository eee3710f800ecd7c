"""A View as one HTML file that needs nothing else, not even a network."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from steelyard.core.files import StrPath, write_atomically
from steelyard.core.formats import check_name
from steelyard.core.view import Chart, View


def templates(*packages: str) -> Environment:
    """The templates of `packages`, which may use those that draw a View."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, "steelyard.core")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.tests["chart"] = lambda block: isinstance(block, Chart)
    return environment


def write_report(view: View, path: StrPath) -> None:
    check_name(path, "HTML")
    page = templates().get_template("report.html").render(view=view, plotly=get_plotlyjs())
    write_atomically(path, page)
