"""Small sums that several packages need."""


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def ratio(amount: float | None, whole: float | None) -> float | None:
    """None where either is unknown, or there is no whole."""
    return float(amount / whole) if amount is not None and whole else None
