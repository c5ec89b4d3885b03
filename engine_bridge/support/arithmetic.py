"""Small sums that several packages need."""


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)
