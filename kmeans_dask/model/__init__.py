"""The result of a fit, which is transforms and an assigner, and the forms in which it is stored."""
