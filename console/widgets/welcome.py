"""What stands in the timeline's place until there is a step to show."""

from console.widgets.axes import bar
from console.widgets.canvas import Line, wrapped
from console.workspace import Workspace


def welcome(workspace: Workspace, width: int, height: int) -> list[Line]:
    width = min(width - 2, 100)
    lines = [row for line in _lines(workspace, width) for row in wrapped(line, width)]
    return [()] * max((height - len(lines)) // 3, 0) + [[" ", *line] for line in lines]


def _lines(workspace: Workspace, width: int) -> list[Line]:
    link, url = workspace.deck.state.link, workspace.client.url
    if link.state == "loading":
        lines: list[Line] = [[(link.detail, "bold")]]
        if link.fraction is not None:
            lines.append(
                [*bar(link.fraction, min(width - 6, 60), "accent"), f" {link.fraction:.0%}"]
            )
        return [
            *lines,
            [("A model is downloaded once, then kept. ", "muted"), *_key("q", "quits.")],
        ]
    if link.state != "up":
        return [
            [(f"Connecting to {url}", "bold")],
            [(link.detail, "pressure")],
            [("Trying every second. ", "muted"), *_key("6", "opens stored runs meanwhile.")],
        ]
    demo = [] if workspace.read_only else _key("d", "starts demo traffic. Or send your own:")
    return [
        [("The engine is ready, and has had no request yet.", "bold")],
        demo or [("Send it one:", "muted")],
        [(f"  curl {url}/v1/completions \\", "accent")],
        [("""    -H 'Content-Type: application/json' -d '{"prompt": "Hello"}'""", "accent")],
        [(f"Any OpenAI client works, with the base URL {url}/v1", "muted")],
    ]


def _key(key: str, does: str) -> Line:
    return [(key, "key"), (f" {does}", "muted")]
