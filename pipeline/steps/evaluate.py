"""What goes into metrics.json."""

from typing import Any

from kmeans_dask import Points

FORMAT_VERSION = 1


def measure(model: Any, points: Points) -> dict[str, Any]:
    used = int(model.cluster_sizes_.sum())
    clusters = [
        {"cluster": i, "size": int(size), "share": size / used, "centre": centre}
        for i, (size, centre) in enumerate(
            zip(model.cluster_sizes_, model.cluster_centers_, strict=True)
        )
    ]
    return {
        "format": FORMAT_VERSION,
        "n_rows": points.n_rows,
        "n_skipped": points.n_rows - used,
        "n_features": points.n_features,
        "feature_names": points.feature_names,
        "n_clusters": len(clusters),
        "n_iter": model.n_iter_,
        "inertia": model.inertia_,
        "clusters": clusters,
        "history": [
            {"iteration": e.iteration, "inertia": e.inertia, "shift": e.shift}
            for e in model.history_
        ],
    }
