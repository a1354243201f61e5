"""Frozen subsets of a benchmark."""
