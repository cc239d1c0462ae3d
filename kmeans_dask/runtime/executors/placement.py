"""Which worker has which parts. Moving a part costs its caches, so as few move as possible."""

import heapq
from collections import Counter

#: Passes over which a worker must be slow. One pass's times depend on what it had to read again.
_FEWEST_PASSES = 3
#: The share of a pass's time that a new placement must promise to save. Less is within the noise.
_LEAST_SAVING = 0.15
#: Below this many seconds lost in all, a fit is too short for its placement to matter.
_LEAST_SECONDS_LOST = 0.5

Homes = dict[str, tuple[int, ...]]


class Placement:
    def __init__(self, sizes: list[int]) -> None:
        """`sizes` are the parts' rows."""
        self._sizes = sizes
        self._homes: Homes = {}
        self._threads: dict[str, int] = {}
        #: By worker, the speed of one thread beside the average one's, as far as it is known.
        self._paces: dict[str, float] = {}
        #: Since parts last moved. The pass after that fills the caches, and says what a move costs.
        self._passes = 0
        self._filling_seconds = 0.0
        self._seconds: Counter[str] = Counter()

    def homes(self, threads: dict[str, int]) -> Homes:
        """Each worker's parts, for workers with so many threads."""
        if threads != self._threads:
            self._threads = threads
            self._adopt(self._apportioned(self._paces))
        return self._homes

    def _adopt(self, homes: Homes) -> None:
        self._homes, self._passes, self._seconds = homes, 0, Counter()

    def _rows(self, parts: tuple[int, ...]) -> int:
        return sum(self._sizes[part] for part in parts)

    def _apportioned(self, paces: dict[str, float]) -> Homes:
        speeds = {worker: n * paces.get(worker, 1) for worker, n in self._threads.items()}
        rows_per_speed = sum(self._sizes) / sum(speeds.values())
        homes: dict[str, list[int]] = {worker: [] for worker in speeds}
        rows, homeless = dict.fromkeys(speeds, 0), set(range(len(self._sizes)))
        for worker, speed in speeds.items():
            for part in self._homes.get(worker, ()):
                if rows[worker] + self._sizes[part] / 2 <= rows_per_speed * speed:
                    homes[worker].append(part)
                    rows[worker] += self._sizes[part]
                    homeless.remove(part)
        # Each goes to the worker that would be done with it first.
        usual = sum(self._sizes) / len(self._sizes)
        queue = [((rows[worker] + usual) / speed, worker) for worker, speed in speeds.items()]
        heapq.heapify(queue)
        for part in sorted(homeless):
            _, worker = queue[0]
            homes[worker].append(part)
            rows[worker] += self._sizes[part]
            heapq.heapreplace(queue, ((rows[worker] + usual) / speeds[worker], worker))
        return {worker: tuple(sorted(parts)) for worker, parts in homes.items() if parts}

    def observe(self, seconds: dict[str, float]) -> None:
        """Take in each worker's time for a pass. One that stays slow gives up parts."""
        if seconds.keys() != self._homes.keys():
            return
        self._passes += 1
        if self._passes == 1:
            self._filling_seconds = max(seconds.values())
            return
        self._seconds.update(seconds)
        if self._passes > _FEWEST_PASSES:
            self._relieve_slow_workers()

    def _relieve_slow_workers(self) -> None:
        longest = max(self._seconds.values())
        lost = longest - sum(self._seconds.values()) / len(self._seconds)
        if lost < max(_LEAST_SECONDS_LOST, _LEAST_SAVING * longest):
            return
        speeds = {w: self._rows(parts) / self._seconds[w] for w, parts in self._homes.items()}
        usual = sum(speeds.values()) / sum(self._threads[worker] for worker in speeds)
        paces = self._paces | {w: speed / self._threads[w] / usual for w, speed in speeds.items()}
        homes = self._apportioned(paces)
        expected = max(
            self._rows(parts) / (usual * paces.get(w, 1) * self._threads[w])
            for w, parts in homes.items()
        )
        arriving = (set(parts) - set(self._homes.get(w, ())) for w, parts in homes.items())
        usual_parts = len(self._sizes) / len(homes)
        moving_seconds = self._filling_seconds * max(map(len, arriving)) / usual_parts
        # As with renting and buying: move once the waiting has cost as much as the move will.
        if longest - expected > max(_LEAST_SAVING * longest, moving_seconds):
            self._paces = paces
            self._adopt(homes)
