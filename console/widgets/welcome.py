"""The placeholder shown instead of the timeline until the first step."""

from console.session.workspace import Workspace
from console.widgets.canvas import hint
from recipes.reports.render.lines import Line, progress_bar, wrapped

_ONCE = "A model is downloaded once, then kept. `q` quits."


def welcome(workspace: Workspace, width: int, height: int) -> list[Line]:
    width = min(width - 2, 100)
    lines = [row for line in _lines(workspace, width) for row in wrapped(line, width)]
    return [()] * max((height - len(lines)) // 3, 0) + [[" ", *line] for line in lines]


def _lines(workspace: Workspace, width: int) -> list[Line]:
    if workspace.attached is None:
        return []
    link, url = workspace.source.state.link, workspace.client.url
    if link.state == "loading":
        lines: list[Line] = [[(link.detail, "bold")]]
        if link.fraction is not None:
            lines.append(
                [
                    *progress_bar(link.fraction, min(width - 6, 60), "accent"),
                    f" {link.fraction:.0%}",
                ]
            )
        return [
            *lines,
            hint("" if workspace.settings.engine.simulate else _ONCE),
        ]
    if link.state != "up":
        return [
            [(f"Connecting to {url}", "bold")],
            [(link.detail, "pressure")],
            hint("Trying every second. `6` opens stored runs meanwhile."),
        ]
    demo = "Send it one:" if workspace.read_only else "`d` starts demo traffic. Or send your own:"
    return [
        [("The engine is ready, and has had no request yet.", "bold")],
        hint(demo),
        [(f"  curl {url}/v1/completions \\", "accent")],
        [("""    -H 'Content-Type: application/json' -d '{"prompt": "Hello"}'""", "accent")],
        [(f"Any OpenAI client works, with the base URL {url}/v1", "muted")],
    ]
