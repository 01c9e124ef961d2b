"""The plain containers: any tensors, under the names that they have."""

from functools import partial

from portamento.formats import writing
from portamento.recipes.ledger import unchanged
from portamento.targets.target import Bundle, Job, Target, WeightFile


def _plan(container: str, job: Job) -> Bundle:
    tensors = job.checkpoint.tensors
    name = "model.safetensors" if len(writing.shards(tensors, job.shard_bytes)) > 1 else ""
    weights = [WeightFile(name, container, tensors, job.shard_bytes)]
    return Bundle(unchanged(tensors), weights, unchecked="these are plain tensors, with no network to run")


CONTAINERS: tuple[Target, ...] = tuple(
    Target(name, partial(_plan, name), shards=name == "safetensors", one_file=True) for name in writing.CONTAINERS
)
