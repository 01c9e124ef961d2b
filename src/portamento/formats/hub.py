"""Models named by a Hugging Face id."""

import os
import re
from pathlib import Path

from portamento.errors import PortamentoError, first_line
from portamento.formats.folders import USUAL_NAMES

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".msgpack", ".npz", ".pdparams", ".onnx")
_TEXTS = (".json", ".txt", ".yaml")


def locate(source: str | os.PathLike[str]) -> Path:
    """The file or folder that `source` stands for, downloading it if it is a Hub id."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    named = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)
    if not named or path.suffix in _WEIGHTS or path.parent.exists():
        raise PortamentoError(
            f"{source} does not exist", "Give a file, a folder, or a Hugging Face id such as owner/model."
        )
    return _download(str(source))


def _wanted(files: list[str]) -> list[str]:
    """One copy of the weights, where a repository has them for several frameworks, and the small text files."""
    top = [name for name in files if "/" not in name]
    usual = next((name for name in USUAL_NAMES if name in top), None)
    texts = [name for name in top if name.endswith(_TEXTS) and not name.endswith(".index.json")]
    if usual is None:
        weights = [name for name in top if name.endswith((*_WEIGHTS, ".index.json"))]
        return texts + (weights or ["*.mlpackage/*", "*.mlmodelc/*"])
    stem, ending = usual.split(".")[:2]
    return [*texts, usual, *([f"{stem}-*.{ending}"] if usual.endswith(".json") else [])]


def _download(repository: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        # Not list_repo_files: with no connection, it retries for half a minute before the cache can be used.
        files = [file.rfilename for file in hub.model_info(repository).siblings or []]
        return Path(hub.snapshot_download(repository, allow_patterns=_wanted(files)))
    except errors.GatedRepoError as error:
        raise PortamentoError(
            f"{repository} is gated on the Hugging Face Hub",
            "Accept its terms on its page, then run: hf auth login",
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise PortamentoError(
            f"{repository} is neither a path here nor a model on the Hugging Face Hub",
            "Check the spelling. For a private model, run: hf auth login",
        ) from error
    except Exception as error:  # the HTTP client, and so its errors, change with the Hub library's version
        cached = (hub.try_to_load_from_cache(repository, name) for name in USUAL_NAMES)
        if weights := next((path for path in cached if isinstance(path, str)), None):
            return Path(weights).parent
        raise PortamentoError(
            f"{repository} is not a path here, and the Hugging Face Hub didn't give it ({first_line(error)})",
            "Check the name and the connection, or download the model and give its folder.",
        ) from error
