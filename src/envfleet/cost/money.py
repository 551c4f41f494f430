"""How amounts of money are written."""

import math


def dollars(amount: float | None) -> str:
    """An amount as text, or "unknown". Below a dime it has two significant digits, so it never reads as free."""
    if amount is None:
        return "unknown"
    decimals = 2
    if 0 < amount < 0.1:
        decimals = 1 - math.floor(math.log10(amount))
    return f"${amount:,.{decimals}f}"
