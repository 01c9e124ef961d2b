"""What every target asks of the model that it is to write."""

from portamento.families.whisper.layouts import LAYOUTS
from portamento.recipes.ledger import Plan
from portamento.targets.target import Job


def canonical_of(job: Job) -> Plan:
    """From the job's tensors to the canonical ones."""
    assert job.model is not None
    return LAYOUTS[job.model.layout].canonical(job.model)
