"""The benchmark's ports, as tests: every right one passes, and every planted fault is found, located and named."""

import pytest

import portamento
from testbed.faults import blind
from testbed.faults.catalogue import right_ports, wrong_ports


@pytest.mark.parametrize("port", list(wrong_ports()), ids=lambda port: f"{port.architecture}: {port.kind}")
def test_a_planted_fault(port):
    verdict = portamento.verify(*port.build())
    assert verdict.passed is False and not verdict
    assert verdict.first_divergence.layer == port.layer
    assert port.kind in verdict.first_divergence.cause


@pytest.mark.parametrize("port", list(right_ports()), ids=lambda port: port.architecture)
def test_a_right_port(port):
    verdict = portamento.verify(*port.build())
    assert verdict.passed and verdict.levels.outputs == "passed" and len(verdict.layers) > 3


@pytest.mark.parametrize("name", blind.PORTS)
def test_a_port_that_was_written_without_sight_of_the_verifier(name):
    case = blind.PORTS[name]()
    # Each model in its own framework shows that the label is true.
    assert (case.apart() < 1e-4) == case.right
    assert portamento.verify(case.reference, case.port, case.inputs).passed is case.right
