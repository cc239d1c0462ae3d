"""How much a run read and kept, for its manifest and its log."""

from typing import Any

from dask.utils import format_bytes

from kmeans_dask import Points


def reads_of(points: Points) -> dict[str, Any]:
    """Call it before the points' `with` block ends."""
    facts = points.traffic()._asdict()
    return {"input_reads": round(facts.pop("rows_read") / points.n_rows, 2), **facts}


def describe_reads(reads: dict[str, Any]) -> str:
    size = {name: format_bytes(value) for name, value in reads.items() if "bytes" in name}
    times = "once" if reads["input_reads"] == 1 else f"{reads['input_reads']:g} times"
    return (
        f"The input was read {times}. Cached: {size['cached_bytes']} of chunks, and "
        f"{size['state_bytes']} of bounds and border rows. Spilled: {size['spilled_bytes']}, "
        f"with {size['bytes_read_from_spill']} read back."
    )
