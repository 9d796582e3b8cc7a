"""Whole datasets as columns, worked on in blocks and hash partitions."""
