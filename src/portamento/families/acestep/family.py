"""Find ACE-Step's components in a checkpoint, under whatever prefixes they have."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from portamento.errors import PortamentoError, some
from portamento.families.acestep.component import Component, Sizes
from portamento.families.acestep.dcae import DCAE
from portamento.families.acestep.transformer import TRANSFORMER
from portamento.families.acestep.vocoder import VOCODER
from portamento.families.companions import check_for_adapter
from portamento.families.family import Family, builtin_recipe
from portamento.formats.text import read_settings
from portamento.model import Assumption, LoadOptions, Model
from portamento.model.facts import typed_choices
from portamento.recipes.adapters import lora_names, refuse_lora
from portamento.recipes.conform import conform
from portamento.recipes.ledger import Plan
from portamento.targets.target import Target
from portamento.tensors import Checkpoint, Shape, Tensors

COMPONENTS = (VOCODER, DCAE, TRANSFORMER)

_TRAINING_ONLY = re.compile(
    r"(mert_model|hubert_model|lyric_processor|text_encoder_model)\..*|.*(resampler\w*|mel_transform)\..*"
)
# Layers that only ACE-Step's transformer has, for a file that holds nothing but their adapters.
_ADAPTED = re.compile(r"transformer_blocks\.\d+\.cross_attn\.to_|lyric_encoder\.encoders\.|genre_embedder\.")
_STACKS = re.compile(r"^(transformer_blocks|lyric_encoder\.encoders|backbone\.stages\.\d+)\.\d+")


def _prefixes(checkpoint: Checkpoint, component: Component) -> list[str]:
    pattern = re.compile(rf"(|.*?\.)(?:{component.mark})")
    return list(
        {found[1]: None for name in checkpoint if name.endswith(".weight") and (found := pattern.fullmatch(name))}
    )


def split(checkpoint: Checkpoint) -> Plan:
    """Each released tensor becomes `folder/name`."""
    homes = {}
    for component in COMPONENTS:
        prefixes = _prefixes(checkpoint, component)
        if len(prefixes) > 1:
            raise PortamentoError(
                f"there is more than one {component.class_name}, under {some(prefixes)}",
                "Choose one with --take PREFIX.",
            )
        if prefixes:
            homes[component] = prefixes[0]
    plan, vocoder = Plan(), builtin_recipe(Path(__file__).with_name("vocoder.yaml"), {})
    for name, tensor in checkpoint.items():
        for component, prefix in homes.items():
            own = name.removeprefix(prefix)
            if name.startswith(prefix) and re.fullmatch(component.owns, own.partition(".")[0]):
                made = vocoder.apply({own: tensor}).tensors if component is VOCODER else {own: tensor}
                released = {f"{component.folder}/{key}": value for key, value in made.items()}
                plan.put((name,), released, "weight norm unfolded" if len(made) > 1 else "")
                break
        else:
            plan.drop(name, "used only in training" if _TRAINING_ONLY.fullmatch(name) else "it belongs to no component")
    return plan


def tensors_of(plan: Plan, folder: str) -> Tensors:
    return {name.partition("/")[2]: t for name, t in plan.tensors.items() if name.startswith(f"{folder}/")}


def _check(component: Component, size: Sizes, checkpoint: Checkpoint, prefix: str) -> None:
    """Every name must be there, and the layers of one stack must agree in shape."""
    votes: dict[str, Counter[Shape]] = defaultdict(Counter)
    for name, tensor in size.tensors.items():
        votes[_STACKS.sub(r"\1", name)][tensor.shape] += 1
    names = [*component.names(size), *component.optional]
    expected = {name: next(iter(votes[_STACKS.sub(r"\1", name)].most_common()), ((), 0))[0] for name in names}
    conform(size.tensors, expected, checkpoint.path, component.class_name, component.optional, lambda n: prefix + n)


def _config_file(checkpoint: Checkpoint, load_options: LoadOptions, component: Component) -> Path | None:
    for path in (load_options.config, checkpoint.path.with_name("config.json")):
        if path and path.is_file() and read_settings(path).get("_class_name") == component.class_name:
            return path
    return None


def _stated(checkpoint: Checkpoint, load_options: LoadOptions, component: Component) -> dict[str, Any]:
    path = _config_file(checkpoint, load_options, component)
    return read_settings(path) if path else {}


class AceStepFamily(Family):
    name = "acestep"
    runs = False

    def layout_of(self, checkpoint: Checkpoint) -> str | None:
        if any(map(_ADAPTED.search, lora_names(checkpoint))):
            return "ace-step"
        # A DCAE with three input channels is for pictures.
        audio = any(
            name.endswith("encoder.conv_in.weight") and tensor.shape[1:2] != (3,) for name, tensor in checkpoint.items()
        )
        return "ace-step" if any(_prefixes(checkpoint, c) for c in COMPONENTS if audio or c is not DCAE) else None

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        typed_choices(load_options.settings, {}, "--set", "ACE-Step, whose settings are given with --config")
        refuse_lora(checkpoint, checkpoint.path, "an ACE-Step")
        plan, configs, assumptions = split(checkpoint), {}, []
        for component in reversed(COMPONENTS):
            if not (tensors := tensors_of(plan, component.folder)):
                continue
            prefix = _prefixes(checkpoint, component)[0]
            size = Sizes(tensors, prefix)
            _check(component, size, checkpoint, prefix)
            derived, stated = component.derive(size), _stated(checkpoint, load_options, component)
            for key, value in derived.items():
                # The others have several spellings, or no effect on the tensors.
                if (
                    key in stated
                    and stated[key] != value
                    and not key.endswith(("_type", "_types", "multiscales", "inner_dim", "ratio"))
                ):
                    raise PortamentoError(
                        f"the config has {key} = {stated[key]}, but the shapes of {component.class_name} give {value}",
                        "Give this checkpoint's own config, or leave --config out to derive one.",
                    )
            defaults = {key: value for key, value in component.defaults(derived).items() if key not in derived | stated}
            configs[component.folder] = {"_class_name": component.class_name} | derived | defaults | stated
            if defaults:
                reason = "the released model's, since no shape shows them"
                assumptions.append(Assumption(component.folder, defaults, reason, "--config FILE"))
        if load_options.config and not any(
            _stated(checkpoint, load_options, c) for c in COMPONENTS if c.folder in configs
        ):
            classes = ", ".join(config["_class_name"] for config in configs.values())
            raise PortamentoError(
                f"{load_options.config} is for none of this checkpoint's components",
                f"Its `_class_name` should be one of: {classes}.",
            )
        notes = tuple(check_for_adapter(checkpoint))
        stated_in = (_config_file(checkpoint, load_options, c) for c in COMPONENTS if c.folder in configs)
        files = tuple(filter(None, stated_in))
        return Model(self.name, "ace-step", checkpoint, configs, None, None, tuple(assumptions), notes, files=files)

    def canonical(self, model: Model) -> Plan:
        return split(model.checkpoint)

    def load(self, model: Model) -> NoReturn:
        raise PortamentoError(
            "ACE-Step's networks are not part of Portamento, so this checkpoint can't be run",
            "To compare the weights alone: portamento diff A B",
        )

    def loaded(self, model: Model, device: str | None = None) -> NoReturn:
        self.load(model)

    def exporters(self) -> Sequence[Target]:
        from portamento.families.acestep.exporters import EXPORTERS

        return EXPORTERS
