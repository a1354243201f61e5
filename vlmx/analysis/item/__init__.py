"""One item of a run: what the model got, and what it said."""
