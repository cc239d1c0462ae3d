"""How often an input was read, and what was kept to spare that."""

from typing import NamedTuple


class Traffic(NamedTuple):
    """Over all processes."""

    rows_read: int = 0  #: From the input itself.
    bytes_read_from_spill: int = 0
    cached_bytes: int = 0  #: Whole chunks, in memory.
    state_bytes: int = 0  #: Bounds and border rows, in memory.
    spilled_bytes: int = 0

    def plus(self, other: "Traffic") -> "Traffic":
        """With that of other parts."""
        return Traffic(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def then(self, later: "Traffic") -> "Traffic":
        """With that of a later read. Of what is kept, the most at any time counts."""
        return Traffic(
            self.rows_read + later.rows_read,
            self.bytes_read_from_spill + later.bytes_read_from_spill,
            max(self.cached_bytes, later.cached_bytes),
            max(self.state_bytes, later.state_bytes),
            max(self.spilled_bytes, later.spilled_bytes),
        )
