"""Fitted steps that turn rows into the features that are clustered."""
