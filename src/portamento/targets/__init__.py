"""One module a target: how a model is written for it."""

from portamento.targets import ace_step, containers, flax, library, runtimes, torchaudio, transformers, wenet
from portamento.targets.target import Target

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        *containers.TARGETS,
        transformers.TARGET,
        torchaudio.TARGET,
        flax.TARGET,
        library.DIFFUSERS,
        wenet.WENET,
        wenet.PADDLE,
        ace_step.TARGET,
        *runtimes.TARGETS,
    )
}
