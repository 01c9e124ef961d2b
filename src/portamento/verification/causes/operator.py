"""Two graphs of one runtime that do different things at the same place."""

from portamento.verification.suspect import Finding, Suspect


def another_operator(suspect: Suspect) -> Finding | None:
    if not suspect.reference.framework == suspect.port.framework in ("mil", "onnx"):
        return None
    ours, theirs = suspect.reference.layer(suspect.culprit.reference), suspect.port.layer(suspect.culprit.port)
    if not (ours.leaf and theirs.leaf) or ours.kind == theirs.kind:
        return None
    return Finding(
        "another operator",
        "Compare the two graphs from here on: a step was left out, added or replaced.",
        f"The graphs part here: the reference has {ours.kind} where the port has {theirs.kind}.",
    )
