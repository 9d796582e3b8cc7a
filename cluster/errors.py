class Failure(Exception):
    """A fault whose message tells the user all: it is neither retried nor given a traceback."""
