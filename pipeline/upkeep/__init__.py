"""Checks, frees and erases what a root holds."""
