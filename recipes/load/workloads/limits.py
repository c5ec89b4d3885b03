"""Limits on a recipe's size, which bound the memory of a run."""

from engine_bridge.protocol.errors import BadInput

MAX_RUN_REQUESTS = 5_000_000  # a result holds the output length of each
MAX_RUN_TRIALS = 100_000
MAX_OUTPUT_TOKENS = 2**29  # in one trial, which holds the id and the time of each
MAX_OPEN_BYTES = 2 * 2**30  # of the prompts that have been sent and not yet answered


def check_run_size(requests: int, trials: int) -> None:
    for count, limit, what in (
        (requests, MAX_RUN_REQUESTS, "requests"),
        (trials, MAX_RUN_TRIALS, "trials"),
    ):
        if count > limit:
            raise BadInput(
                f"cells times arms times repeats make more than a run's limit of {limit:,} {what}; "
                "split the recipe, or lower count or repeats"
            )


def check_output_tokens(cell: str, tokens: int) -> None:
    if tokens > MAX_OUTPUT_TOKENS:
        raise BadInput(
            f"cell {cell!r} asks for more than a trial's limit of {MAX_OUTPUT_TOKENS:,} output "
            "tokens; lower count or the lengths"
        )


class OpenPrompts:
    """Counts the memory of open requests, which has no other bound once a server falls behind."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_OPEN_BYTES:
            raise BadInput(
                f"the prompts that wait for an answer have passed the limit of "
                f"{MAX_OPEN_BYTES / 2**30:g} GiB; lower the cell's concurrency, qps or speed"
            )

    def remove(self, size: int) -> None:
        self._bytes -= size
