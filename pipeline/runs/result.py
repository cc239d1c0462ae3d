"""How a run ended."""

from dataclasses import dataclass, field
from typing import Any

_HEADLINE = ("n_rows", "n_clusters", "n_iter", "inertia")


@dataclass
class Result:
    """Filled in as the run goes, so that it also describes one that fails."""

    status: str = "failed"
    run_dir: str | None = None
    resumed_from: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)

    def facts(self) -> dict[str, Any]:
        headline = {name: self.metrics.get(name) for name in _HEADLINE}
        return headline | {"resumed_from": self.resumed_from}

    def summary(self) -> dict[str, Any]:
        return {"status": self.status, "run_dir": self.run_dir} | self.facts()
