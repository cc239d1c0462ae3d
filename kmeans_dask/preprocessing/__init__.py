"""Fitting the steps that turn rows into the features that are clustered."""
