"""The application that the commands are added to."""

from typing import Annotated

import typer
from typer import Option

app = typer.Typer(
    help="Port speech and audio models between frameworks, and show that the port is the same model.",
    epilog="Exit status: 0 done or passed; 1 the models differ; 2 the command or its input can't be used.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"portamento {version('portamento')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
