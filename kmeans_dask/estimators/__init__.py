"""scikit-learn estimators: they check settings and hold fitted state."""
