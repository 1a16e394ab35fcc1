"""The exception by which any part of a run's loop gives up when the run is asked to stop."""


class Stopped(Exception):
    """The run was asked to stop."""
