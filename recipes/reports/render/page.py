"""Reports as one HTML page that needs no other file, no network and no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from engine_bridge.support.display import printable
from recipes.reports.document import SIMULATED, Report
from recipes.reports.render import svg_charts
from recipes.reports.render.palette import COLOURS, TONE_COLOURS


def render_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("recipes.reports.render", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(
        report=report,
        simulated=SIMULATED,
        colours=COLOURS,
        tones=TONE_COLOURS,
        kind_of=lambda block: type(block).__name__,
        draw=svg_charts.draw,
        chart_width=svg_charts.WIDTH,
    )
