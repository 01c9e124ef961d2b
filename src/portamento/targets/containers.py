"""The plain containers: any tensors, under the names that they have."""

from functools import partial

from portamento.formats.writing import CONTAINERS, shards
from portamento.recipes.ledger import unchanged
from portamento.targets.target import Bundle, Job, Target, WeightFile


def _plan(container: str, job: Job) -> Bundle:
    tensors = job.checkpoint.tensors
    name = "model.safetensors" if len(shards(tensors, job.shard_bytes)) > 1 else ""
    return Bundle(unchanged(tensors), [WeightFile(name, container, tensors, job.shard_bytes)])


TARGETS = [
    Target(name, partial(_plan, name), takes_others=True, shards=name == "safetensors") for name in CONTAINERS
]
