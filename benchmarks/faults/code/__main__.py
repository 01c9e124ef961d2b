import argparse

from . import score

parser = argparse.ArgumentParser(description="Score `verify` on ports whose fault is a known line of code.")
parser.add_argument("regex", nargs="?", default="", help="only the cases whose names match")
parser.add_argument("--verbose", action="store_true", help="show what was planted and what was reported")
arguments = parser.parse_args()
score(arguments.regex, arguments.verbose)
