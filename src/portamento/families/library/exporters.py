"""A folder for any class of transformers or diffusers: the weights under their own names, and the config."""

from functools import partial

from portamento.families import LIBRARY
from portamento.formats.text import json_text
from portamento.targets.folders import weight_file
from portamento.targets.target import Bundle, Job, Target
from portamento.tensors.dtypes import is_float

_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".bpe", ".codes")


def _plan(library: str, job: Job) -> Bundle:
    assert job.model is not None
    config, checked = job.model.config, LIBRARY.checked(job.model)
    if "head" in job.options:
        checked.notes.append("--option head was not used: this model keeps the class that its config names.")
    settings = dict(config.settings)
    settings.pop("_name_or_path", None)
    floats = [tensor for tensor in checked.tensors.values() if is_float(tensor.dtype)]
    if library == "transformers" and floats:
        dtype = max(floats, key=lambda tensor: tensor.size).dtype.name
        settings |= {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in settings}
    beside = sorted(config.folder.iterdir()) if config.folder else []
    copies = {
        path.name: path
        for path in beside
        if path.suffix in _COMPANIONS and path.is_file()
        if path.name not in ("config.json", "portamento.json") and not path.name.endswith(".index.json")
    }
    return Bundle(checked, [weight_file(library, checked.tensors, job)], {"config.json": json_text(settings)}, copies)


EXPORTERS: tuple[Target, ...] = (
    Target("transformers", partial(_plan, "transformers"), options={"head": str}, shards=True),
    Target("diffusers", partial(_plan, "diffusers"), shards=True),
)
