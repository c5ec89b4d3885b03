"""The commands, by job, and `stepdeck --help`, which fits them on an 80x24 screen."""

from itertools import zip_longest

Jobs = dict[str, dict[str, str]]

_LEFT: Jobs = {
    "Serve and watch": {
        "serve": "run our engine, or a vLLM",
        "attach": "open the console on servers",
        "record": "record them, with no screen",
        "doctor": "check this install",
    },
    "Find what is wrong": {
        "show": "report on a run",
        "findings": "problems and SLO breaches",
        "servers": "each server of a fleet",
        "stalls": "the longest token gaps",
        "request": "why one request waited",
        "clients": "which tenant delays which",
        "cache": "why the prefix cache missed",
        "compare": "before and after a change",
        "replay": "play a run in the console",
    },
}
_RIGHT: Jobs = {
    "Test and apply a change": {
        "ab": "A/B test a policy change",
        "tune": "search for the best policy",
        "policy": "show or switch the policy",
        "run": "run a recipe (a benchmark)",
        "recipes": "list the bundled recipes",
    },
    "Size a deployment": {
        "capacity": "rate and replicas at SLO",
        "plan-memory": "weights and KV cache",
        "calibrate": "fit a step cost model",
    },
    "Manage the history": {
        "runs": "list and label stored runs",
        "query": "read them with SQL",
        "export": "write one as data or a page",
        "import": "read vLLM's iteration log",
        "prune": "delete old runs",
    },
}
_COLUMN_WIDTH = 41

COMMANDS = tuple(name for job in (_LEFT | _RIGHT).values() for name in job)


def overview() -> str:
    rows = zip_longest(_column(_LEFT), _column(_RIGHT), fillvalue="")
    return "\n".join(
        [
            "Usage: stepdeck [COMMAND] [FLAGS]        Each command has its own --help.",
            *(f"{left:<{_COLUMN_WIDTH}}{right}".rstrip() for left, right in rows),
            "",
            "With no command, stepdeck opens the console and, if no engine runs, starts one.",
            "`stepdeck serve --help` explains its engine and policy flags, such as --model.",
        ]
    )


def _column(jobs: Jobs) -> list[str]:
    lines = []
    for job, commands in jobs.items():
        width = max(8, *map(len, commands))
        lines += ["", job, *(f"  {name:<{width}}  {does}" for name, does in commands.items())]
    return lines
