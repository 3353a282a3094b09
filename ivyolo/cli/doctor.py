"""``ivyolo doctor``."""

import typer


def doctor() -> None:
    """Say what is built, and run every kernel against its reference on this machine."""
    from ivyolo.cli.doctor_checks import examine

    raise typer.Exit(0 if examine() else 1)
