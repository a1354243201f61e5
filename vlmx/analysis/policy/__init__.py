"""Choosing a planner policy from a sweep."""
