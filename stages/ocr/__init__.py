"""Documents to pages with words, lines and regions in reading order."""
