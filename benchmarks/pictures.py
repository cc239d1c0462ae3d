"""Draw the manual's plots: the speed table as it stands in docs/, and shapes with a kernel."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_circles, make_moons

from kmeans_dask import KernelKMeans, KMeans, plot_clusters
from kmeans_dask.defaults import COLOURS

DOCS = Path(__file__).parent.parent / "docs"


def speed() -> None:
    table = re.search(r"\| Seconds \(inertia\).*?\n\n", (DOCS / "performance.md").read_text(), re.S)
    header, _, *rows = (line.split("|")[1:-1] for line in table[0].strip().splitlines())
    figure, panels = plt.subplots(2, len(rows) // 2, figsize=(12, 4), sharey=True, layout="tight")
    names = [name.strip() for name in header[2:-1]]
    for ax, row in zip(panels.flat, rows, strict=True):
        seconds = [float(cell.split()[0]) for cell in row[2:-1]]
        colours = np.where(np.arange(len(names)), "#aaaaaa", COLOURS[0])
        ax.bar_label(ax.barh(names, seconds, color=colours), padding=2, fontsize=8)
        ax.set(title=row[0].strip(), xlabel="seconds", xlim=(0, 1.25 * max(seconds)))
        ax.spines[["top", "right"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.savefig(DOCS / "images/speed.png", dpi=100, bbox_inches="tight")


def kernels() -> None:
    rings = make_circles(4000, noise=0.06, factor=0.5, random_state=0)[0]
    shapes = rings, make_moons(4000, noise=0.08, random_state=0)[0]
    figure, panels = plt.subplots(1, 4, figsize=(10, 2.5))
    fits = ((rows, kind) for rows in shapes for kind in (KMeans, KernelKMeans))
    for ax, (rows, kind) in zip(panels, fits, strict=True):
        plot_clusters(kind(2).fit(rows), rows, ax).set_title(kind.__name__)
        ax.set_axis_off()
    figure.savefig(DOCS / "images/kernels.png", dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    speed()
    kernels()
