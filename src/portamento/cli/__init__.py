"""The command line: parse, call the API, print."""

import gc

from portamento.cli.commands import app


def main() -> None:
    gc.set_threshold(200_000)  # imports and headers make many objects and no garbage
    app(prog_name="portamento")
