"""The errors that a user can mend."""

import importlib.util


class InputError(ValueError):
    """A file or a setting is at fault. The message names it and the cause, on one line."""


class BrokenImageError(InputError):
    """An image cannot be read. Work on many frames reports this and goes on without the frame."""


def require_packages(*names: str) -> None:
    """For the optional dependencies, whose import names are also their package names."""
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise InputError(f"this needs more packages: pip install {' '.join(missing)}")
