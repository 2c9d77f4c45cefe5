"""Bad options and requests raise ValueError. These are the other failures."""


class StageError(RuntimeError):
    """A stage was lost, and has not come back in time."""
