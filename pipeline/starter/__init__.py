"""`init`: from the data that a user has to a pipeline file that runs as it is."""
