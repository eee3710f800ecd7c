"""A View as one HTML file that needs nothing else, not even a network."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from steelyard.core.files import StrPath, write_atomically
from steelyard.core.view import Chart, View


def write_report(view: View, path: StrPath) -> None:
    templates = Environment(
        loader=PackageLoader("steelyard.core"), autoescape=True, undefined=StrictUndefined
    )
    templates.tests["chart"] = lambda block: isinstance(block, Chart)
    page = templates.get_template("report.html").render(view=view, plotly=get_plotlyjs())
    write_atomically(path, page)
