"""How often an input was read, and what was kept to spare that."""

from typing import NamedTuple


class Traffic(NamedTuple):
    """Over all processes."""

    rows_read: int = 0  #: From the input itself.
    bytes_read_from_spill: int = 0
    cached_bytes: int = 0  #: Whole chunks, in memory.
    state_bytes: int = 0  #: Bounds and border rows, in memory.
    spilled_bytes: int = 0


def together(*of_parts: Traffic) -> Traffic:
    return Traffic(*map(sum, zip(*of_parts, strict=True)))


def in_turn(earlier: Traffic, later: Traffic) -> Traffic:
    """Of two reads. Of what is kept, the most at any time counts."""
    return Traffic(
        earlier.rows_read + later.rows_read,
        earlier.bytes_read_from_spill + later.bytes_read_from_spill,
        max(earlier.cached_bytes, later.cached_bytes),
        max(earlier.state_bytes, later.state_bytes),
        max(earlier.spilled_bytes, later.spilled_bytes),
    )
