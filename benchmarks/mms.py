"""A random MMS aligner of the true size, from torchaudio to transformers to Flax."""

import shutil
from pathlib import Path

from benchmarks.harness import Usage, alternate, call, goal, portamento, scratch

PARAMETERS = 315_469_471


def aligner():
    import torchaudio

    convs = [(512, 10, 5), *[(512, 3, 2)] * 4, *[(512, 2, 2)] * 2]
    return torchaudio.models.wav2vec2_model(
        "layer_norm", convs, True, 1024, 0, 128, 16, 24, 16, 0, 4096, 0, 0, True, 0, 31
    )


def make(path: str) -> None:
    import torch

    torch.manual_seed(0)
    state = aligner().state_dict()
    assert sum(tensor.numel() for tensor in state.values()) == PARAMETERS
    torch.save({name: t + 0.1 * torch.randn_like(t) if t.ndim == 1 else t for name, t in state.items()}, path)


def save_probes(source: str, path: str) -> None:
    """The inputs that verifying runs both models on."""
    import numpy as np

    from portamento.model import LoadOptions
    from portamento.sources.artifacts import open_artifact
    from portamento.verification.probe import Probe

    cases = Probe().cases(open_artifact(source, LoadOptions()).load(None))
    np.savez(path, *(inputs["audio"] for case in cases for inputs in (*case.earlier, case.inputs)))


def load_and_run(saved_probes: str, *places: str) -> None:
    """The peer: each model loaded in the usual way and run once on each probe, with nothing compared."""
    import numpy as np
    import torch

    probes = [{"audio": audio} for audio in np.load(saved_probes).values()]
    for place in map(Path, places):
        if (place / "flax_model.msgpack").exists():
            from portamento import load_model

            model = load_model(place)
            for probe in probes:
                model(**probe).block_until_ready()
            continue
        if place.is_dir():
            from transformers import Wav2Vec2ForCTC

            model = Wav2Vec2ForCTC.from_pretrained(place)
        else:
            with torch.device("meta"):
                model = aligner().eval()
            model.load_state_dict(torch.load(place), assign=True)
        with torch.no_grad():
            for probe in probes:
                model(torch.from_numpy(probe["audio"]))


def step(source: Path, output: Path, target: str) -> None:
    def convert(*flags: str) -> Usage:
        shutil.rmtree(output, ignore_errors=True)
        return portamento("convert", source, output, "--to", target, *flags)

    print(f"{source.name} to {target}")
    probes = output.with_name("probes.npz")
    call(save_probes, source, probes)
    ways = {"--no-verify": lambda: convert("--no-verify"), "verified": convert}
    found = alternate(ways | {"load both and run them": lambda: call(load_and_run, probes, source, output)}, 3)
    goal("peak MiB without verification", found["--no-verify"].peak_mib, at_most=400)
    checking = found["verified"].wall - found["--no-verify"].wall
    goal("verification over loading and running", checking / found["load both and run them"].wall, at_most=3)


if __name__ == "__main__":
    with scratch() as folder:
        call(make, folder / "mms.pt")
        step(folder / "mms.pt", folder / "transformers", "transformers")
        step(folder / "transformers", folder / "flax", "flax")
