"""Downloads images from the web."""
