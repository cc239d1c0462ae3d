"""scikit-learn estimators: they check settings, call an algorithm, and hold its model."""
