"""The command line: parse, call the API, print. Each command imports what it needs, which keeps `--help` quick."""

import gc

from portamento.cli import looking, porting, speech
from portamento.cli.app import app

__all__ = ["app", "looking", "main", "porting", "speech"]


def main() -> None:
    gc.set_threshold(200_000)  # imports and headers make many objects and no garbage
    app(prog_name="portamento")
