"""Decoding, resizing and encoding, shared by the stages that store images and the loader."""
