"""How often an input was read, and what was kept to spare that."""

from typing import NamedTuple


class Traffic(NamedTuple):
    """What was read and kept, over all processes, as from `Points.traffic`.

    `rows_read` counts those from the input itself. In memory, `cached_bytes` hold whole chunks, and
    `state_bytes` bounds and border rows. Those two and `spilled_bytes` are the most at any time.
    """

    rows_read: int = 0
    bytes_read_from_spill: int = 0
    cached_bytes: int = 0
    state_bytes: int = 0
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
