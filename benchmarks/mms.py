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


def load_and_run(*places: str) -> None:
    """The peer: each model loaded in the usual way and run once on the bundled speech, with nothing compared."""
    import torch

    from portamento.speech.audio import bundled_clip

    probes = [{"audio": bundled_clip(16_000).samples[None]}]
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
    ways = {"--no-verify": lambda: convert("--no-verify"), "verified": convert}
    found = alternate(ways | {"load both and run them": lambda: call(load_and_run, source, output)}, 3)
    goal("peak MiB without verification", found["--no-verify"].peak_mib, at_most=400)
    checking = found["verified"].wall - found["--no-verify"].wall
    goal("verification over loading and running", checking / found["load both and run them"].wall, at_most=3)


if __name__ == "__main__":
    with scratch() as folder:
        call(make, folder / "mms.pt")
        step(folder / "mms.pt", folder / "transformers", "transformers")
        step(folder / "transformers", folder / "flax", "flax")
