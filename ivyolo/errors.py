"""The error that a user can mend."""


class InputError(ValueError):
    """A file or a setting is at fault. The message names it and the cause, on one line."""


class BrokenImageError(InputError):
    """An image cannot be read. Work on many frames reports this and goes on without the frame."""
