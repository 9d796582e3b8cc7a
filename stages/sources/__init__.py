"""Readers of users' files. Each lists a source as entries; none touches a pixel."""
