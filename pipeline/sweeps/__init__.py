"""Variants of a pipeline, and the comparison of runs."""
