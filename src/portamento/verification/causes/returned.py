"""Every layer is right, and the port returns the wrong things."""

from portamento.tensors.size import Size
from portamento.verification.judging import rounding_noise
from portamento.verification.layers import Failure
from portamento.verification.pairing import Pair, agree
from portamento.verification.recording import OUTPUT, is_output, outputs_of
from portamento.verification.rows import MISSING
from portamento.verification.suspect import Finding


def wrongly_returned(failure: Failure) -> Finding | None:
    row, reference, port = failure.first, failure.reference, failure.port
    if not is_output(row.name) or port.error or reference.error:
        return None
    if row.problem == MISSING:
        counts = len(outputs_of(reference.values)), len(outputs_of(port.values))
        return Finding(
            "missing output",
            f"Return it. If it is left out on purpose, say so in the pairs: {{{row.name!r}: None}}.",
            f"The reference returns {counts[0]} outputs, and the port {counts[1]}.",
        )
    wanted = reference.values[row.name].read()
    for other in (other for other in failure.rows if is_output(other.name) and not other.passed and other != row):
        pair = Pair(row.name, other.port_name, "value", True)
        noise = reference.noise.get(row.name, Size()) | rounding_noise(pair, reference, port)
        if other.port_name in port.values and agree(wanted, port.values[other.port_name].read(), noise):
            first, second = (name.removeprefix(OUTPUT) for name in (row.port_name, other.port_name))
            return Finding(
                "outputs exchanged",
                "Return them in the reference's order, or under its names.",
                f"The port has the reference's {row.name} as its output {second}, and not as {first}.",
            )
    return None
