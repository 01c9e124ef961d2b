"""Two graphs of one runtime that do different things at the same place."""

from portamento.verification.suspect import Finding, Suspect


def another_operator(suspect: Suspect) -> Finding | None:
    if not suspect.reference.framework == suspect.port.framework in ("mil", "onnx", "litert"):
        return None
    reference, port = suspect.reference.layer(suspect.culprit.reference), suspect.port.layer(suspect.culprit.port)
    if not (reference.leaf and port.leaf) or reference.kind == port.kind:
        return None
    return Finding(
        "another operator",
        "Compare the two graphs from here on: a step was left out, added or replaced.",
        f"The graphs part here: the reference has {reference.kind} where the port has {port.kind}.",
    )
