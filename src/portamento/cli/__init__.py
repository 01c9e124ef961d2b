"""The command line: parse, call the API, print."""

from portamento.cli.commands import app


def main() -> None:
    app(prog_name="portamento")
