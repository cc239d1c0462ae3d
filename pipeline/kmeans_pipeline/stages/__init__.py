"""The stages of a run: opening the input, fitting the model, and checking the result."""
