"""From web archives and saved pages to the images that they show, with their alt-text."""
