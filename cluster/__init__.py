"""Where work runs: storage, and Ray."""
