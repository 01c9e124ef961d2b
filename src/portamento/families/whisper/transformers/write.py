"""Write a Whisper model as a folder of transformers."""

from portamento.families.whisper.config import OUTPUT_LAYER
from portamento.families.whisper.source import canonical_of
from portamento.recipes.ledger import Plan
from portamento.targets.folders import weight_file
from portamento.targets.target import Bundle, Job, Target


def _plan(job: Job) -> Bundle:
    canonical, named = canonical_of(job), Plan()
    for name, tensor in canonical.tensors.items():
        named.put((name,), {name if name == OUTPUT_LAYER else f"model.{name}": tensor})
    copies = {path.name: path for path in job.checkpoint.path.parent.glob("*.json")}
    return Bundle(canonical.then(named), [weight_file("transformers", named.tensors, job)], copies=copies)


TRANSFORMERS = Target("transformers", _plan, shards=True)
