"""The root of rubricd's exceptions. Each package defines its own subclasses."""


class RubricdError(Exception):
    pass


class StartupError(RubricdError):
    """A setting or the machine prevents a process from starting. The message names the fix."""


class InputError(RubricdError):
    """A command's input or output file cannot be used. The message names the cause."""
