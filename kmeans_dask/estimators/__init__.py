"""The scikit-learn estimators. Each checks its settings, calls a solver, and holds the `Model`."""
