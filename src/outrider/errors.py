"""Bad options and requests raise ValueError. These are the other failures."""


class StageError(RuntimeError):
    """A stage has died. The engine cannot go on."""
