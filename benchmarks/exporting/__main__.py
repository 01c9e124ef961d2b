"""Print the table: python -m benchmarks.exporting [--ways A,B] [--only NAME,NAME]"""

import argparse
import importlib
import json
import multiprocessing
import os
import resource
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.architectures import ARCHITECTURES
from benchmarks.exporting.checking import check
from benchmarks.exporting.ways import WAYS
from benchmarks.harness import scratch

MOST_CPU_SECONDS = 300
LITERT_EXPORT = Path(sys.prefix, "litert-export")  # where `make` keeps that extra


def _export_and_check(way_name: str, name: str, folder: Path) -> None:
    """In a child process, since an exporter may abort, and leaves its marks on torch."""
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    way, outcome = WAYS[way_name], {"result": "fails"}
    try:
        path, outcome["route"] = way.export(ARCHITECTURES[name], folder)
        outcome["result"] = "crashes"
        (folder / "outcome.json").write_text(json.dumps(outcome))
        normalised = way.target == "coreml" and "builder" in outcome["route"] and "CTC" in ARCHITECTURES[name].kind
        outcome["result"] = check(ARCHITECTURES[name], way.target, path, normalised)
    except Exception as error:
        outcome["why"] = f"{type(error).__name__}: {error}"[:600]
    (folder / "outcome.json").write_text(json.dumps(outcome))


def _cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def run_way(way_name: str, names: list[str]) -> None:
    """Print a line of JSON for each architecture."""
    for package in WAYS[way_name].imports:
        importlib.import_module(package)
    for name in names:
        ARCHITECTURES[name].build()  # so that its imports are made once, and not timed
        with scratch() as folder:
            before = _cpu_seconds()
            child = multiprocessing.get_context("fork").Process(target=_export_and_check, args=(way_name, name, folder))
            child.start()
            child.join()
            told = folder / "outcome.json"
            outcome = json.loads(told.read_text()) if told.exists() else {"result": "fails", "why": "it died"}
        print(json.dumps({"way": way_name, "name": name, "seconds": _cpu_seconds() - before, **outcome}), flush=True)


def _in_a_process(way_name: str, names: list[str]) -> list[dict]:
    command = [sys.executable, "-m", __package__, "--worker", "--ways", way_name, "--only", ",".join(names)]
    environment = dict(os.environ)
    if WAYS[way_name].target == "litert":
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(LITERT_EXPORT)]))
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def print_table(outcomes: list[dict]) -> None:
    ways = list(dict.fromkeys(one["way"] for one in outcomes))
    cells = {(one["name"], one["way"]): one["result"] for one in outcomes}
    names = list(dict.fromkeys(one["name"] for one in outcomes))
    print(f"| Architecture | Kind | {' | '.join(ways)} |\n|{'---|' * (len(ways) + 2)}")
    for name in names:
        print(f"| {name} | {ARCHITECTURES[name].kind} | {' | '.join(cells[name, way] for way in ways)} |")
    for way in ways:
        seconds = sorted(one["seconds"] for one in outcomes if one["way"] == way)
        counts = Counter(cells[name, way] for name in names)
        print(f"{way}: {dict(counts)} of {len(names)}, in a median of {seconds[len(seconds) // 2]:.1f} CPU seconds")
    for one in outcomes:
        if one["way"].startswith("to-") and "why" in one:
            print(f"{one['way']}, {one['name']}: {one['why']}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ways", default=",".join(WAYS))
    parser.add_argument("--only", default=",".join(ARCHITECTURES))
    parser.add_argument("--worker", action="store_true", help="Run one way here, and print JSON.")
    arguments = parser.parse_args()
    ways, names = arguments.ways.split(","), arguments.only.split(",")
    if arguments.worker:
        run_way(ways[0], names)
        return
    os.environ["OMP_NUM_THREADS"] = "1"  # a process with OpenMP's threads can't be forked
    with ThreadPoolExecutor(2) as pool:
        print_table([one for outcomes in pool.map(lambda way: _in_a_process(way, names), ways) for one in outcomes])


if __name__ == "__main__":
    main()
