"""Planted faults: is each found, located and explained, and does no right port fail?"""

from collections import defaultdict

import portamento
from benchmarks.harness import goal
from testbed.faults import blind
from testbed.faults.catalogue import right_ports, wrong_ports


def planted() -> None:
    kinds, misses, passed = defaultdict(list), [], 0
    for port in wrong_ports():
        found = portamento.verify(*port.build()).first_divergence
        passed += found is None
        layer, cause = (found.layer, found.cause) if found else ("", "PASSED")
        kinds[port.kind].append((layer == port.layer, port.kind in cause))
        if not all(kinds[port.kind][-1]):
            misses.append(f"| {port.architecture} | {port.kind} at `{port.layer}` | {cause} at `{layer}` |")
    print("| Fault | Planted | Located | Cause named |\n|---|---|---|---|")
    for kind, results in kinds.items():
        print(f"| {kind} | {len(results)} | {sum(r[0] for r in results)} | {sum(r[1] for r in results)} |")
    print("\n| Model | Planted | Reported |\n|---|---|---|", *misses, sep="\n")
    results = [result for found in kinds.values() for result in found]
    right = list(right_ports())
    failed = [port.architecture for port in right if not portamento.verify(*port.build()).passed]
    print(f"\n{len(results)} faults of {len(kinds)} kinds; {len(right)} right ports; failed: {failed}")
    goal("share located to the layer", sum(r[0] for r in results) / len(results), at_least=0.95)
    goal("share with the right cause", sum(r[1] for r in results) / len(results), at_least=0.8)
    goal("wrong ports that passed", passed, at_most=0)
    goal("right ports that failed", len(failed), at_most=0)


def written_blind() -> None:
    misjudged: dict[bool, list[str]] = {True: [], False: []}
    right = 0
    for name, build in blind.PORTS.items():
        case = build()
        right += case.right
        if portamento.verify(case.reference, case.port, case.inputs).passed is not case.right:
            misjudged[case.right].append(name)
    print(f"\nWritten without sight of the verifier: {len(blind.PORTS) - right} wrong ports and {right} right ones")
    goal(f"wrong ports that passed {misjudged[False]}", len(misjudged[False]), at_most=0)
    goal(f"right ports that failed {misjudged[True]}", len(misjudged[True]), at_most=0)


planted()
written_blind()
