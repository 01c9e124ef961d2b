"""The weight file in a folder of transformers or diffusers."""

from portamento.targets.target import SHARD_BYTES, Job, WeightFile
from portamento.tensors import Tensors

WEIGHTS = {"diffusers": "diffusion_pytorch_model.safetensors", "transformers": "model.safetensors"}


def weight_file(library: str, tensors: Tensors, job: Job, folder: str = "") -> WeightFile:
    return WeightFile(folder + WEIGHTS[library], "safetensors", tensors, job.shard_bytes or SHARD_BYTES)
