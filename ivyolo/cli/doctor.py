"""``ivyolo doctor``."""

from typing import Annotated

import typer


def doctor(
    choices: Annotated[
        bool,
        typer.Option(
            help="On each GPU, try our paths against torch's for the default network, and list"
            " the choices with their timings. The first time takes minutes."
        ),
    ] = True,
) -> None:
    """Say what is built, and run every kernel against its reference on this machine."""
    from ivyolo.cli.doctor_report import examine

    raise typer.Exit(0 if examine(choices) else 1)
