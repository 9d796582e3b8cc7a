"""img2dataset's flags and output layout, over the code that `ingest` uses."""
