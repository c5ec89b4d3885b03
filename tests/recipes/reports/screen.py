import io

from rich.console import Console

from recipes.reports.render.terminal import render_report


def terminal(report, width=80, **options):
    """The report as a terminal of that width shows it."""
    console = Console(width=width, file=io.StringIO(), color_system=None)
    console.print(render_report(report, **options))
    return console.file.getvalue()
