"""Numbers as text, with the digits that tell them apart."""

import itertools
import math
from collections.abc import Iterable

#: float64's last digits are noise.
_MOST_DIGITS = 13
#: A column shows differences down to the first share of its spread, and to the second where two
#: clusters would otherwise look alike.
_USUAL_STEP, _FINEST_STEP = 1 / 20, 1 / 1000


def short(value: float | None, digits: int = 4) -> str:
    if value is None or not math.isfinite(value):
        return "–"
    if not 1e-4 <= abs(value) < 1e15:
        return f"{value + 0.0:.{digits}g}"
    for size, suffix in ((1e9, "G"), (1e6, "M")):
        if digits <= 4 and size <= abs(rounded := float(f"{value:.{digits}g}")) < 1000 * size:
            return f"{rounded / size:.{digits}g}{suffix}"
    # Digits before the point are never rounded away, and a year has no comma.
    rounded = round(value, max(0, digits - 1 - math.floor(math.log10(abs(value)))))
    return f"{rounded:,.15g}" if abs(rounded) >= 1e4 else f"{rounded:.15g}"


def aligned(value: float, largest: float, digits: int) -> str:
    """In a column whose `largest` value has so many digits, all have its decimals."""
    if not 1e-4 <= largest < 1e15:
        return short(value, digits)
    decimals = max(0, digits - 1 - math.floor(math.log10(largest)))
    rounded = round(value, decimals) + 0.0
    return f"{rounded:,.{decimals}f}" if largest >= 1e4 else f"{rounded:.{decimals}f}"


def digits_for(values: Iterable[float | None], spread: float | None = None, least: int = 3) -> int:
    """Without a `spread`, every two of the values are told apart."""
    known = sorted({value for value in values if value is not None and math.isfinite(value)})
    gaps = [above - below for below, above in itertools.pairwise(known)]
    step = min(gaps, default=math.inf)
    if spread:
        step = min(max(step, _FINEST_STEP * spread), _USUAL_STEP * spread)
    largest = max(map(abs, known), default=0)
    if not largest or not 0 < step < math.inf:
        return least
    digits = math.floor(math.log10(largest)) - math.floor(math.log10(step)) + 1
    return min(max(digits, least), _MOST_DIGITS)


def apart(values: list[float | None], least: int = 3) -> list[str]:
    return [short(value, digits_for(values, least=least)) for value in values]


def share(value: float | None, sign: str = "") -> str:
    if value is None:
        return "–"
    return f"{value:{sign}.1%}" if abs(value) >= 0.01 or not value else f"{100 * value:{sign}.2g}%"
