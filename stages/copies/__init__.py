"""Finds the images that are copies of each other."""
