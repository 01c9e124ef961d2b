"""The plain containers: any tensors, under the names that they have."""

from functools import partial

from portamento.formats import writing
from portamento.recipes.ledger import unchanged
from portamento.targets.target import Bundle, Job, Target, WeightFile

_USAGE = {
    "safetensors": "safetensors.torch.load_file({port})",
    "torch": "torch.load({port})",
    "npz": "numpy.load({port})",
    "pdparams": "paddle.load({port})",
    "msgpack": "flax.serialization.msgpack_restore(pathlib.Path({port}).read_bytes())",
}


def _plan(container: str, job: Job) -> Bundle:
    tensors = job.checkpoint.tensors
    name = "model.safetensors" if len(writing.shards(tensors, job.shard_bytes)) > 1 else ""
    weights = [WeightFile(name, container, tensors, job.shard_bytes)]
    usage = "portamento.open({port})" if name else _USAGE[container]
    return Bundle(unchanged(tensors), weights, unchecked="these are plain tensors, with no network to run", usage=usage)


CONTAINERS: tuple[Target, ...] = tuple(
    Target(name, partial(_plan, name), shards=name == "safetensors", one_file=True) for name in writing.CONTAINERS
)
