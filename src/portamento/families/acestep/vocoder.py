"""`ADaMoSHiFiGANV1`: a ConvNeXt backbone and a HiFi-GAN head."""

import math
from typing import Any

from portamento.families.acestep.component import Component, Sizes, layers

_WINDOW, _FILTERS = "mel_transform.spectrogram.window", "mel_transform.mel_scale.fb"


def _derive(size: Sizes) -> dict[str, Any]:
    stages, ups = range(size.count("backbone.stages")), range(size.count("head.ups"))
    kernels = range(size.count("head.resblocks") // max(len(ups), 1))
    derived = {
        "input_channels": size("backbone.channel_layers.0.0.weight", 1),
        "depths": [size.count(f"backbone.stages.{n}") for n in stages],
        "dims": [size(f"backbone.stages.{n}.0.gamma") for n in stages],
        "kernel_sizes": [size("backbone.stages.0.0.dwconv.weight", 2)],
        "upsample_kernel_sizes": [size(f"head.ups.{n}.weight_v", 2) for n in ups],
        "resblock_kernel_sizes": [size(f"head.resblocks.{n}.convs1.0.weight_v", 2) for n in kernels],
        "num_mels": size("head.conv_pre.weight_v", 1),
        "upsample_initial_channel": size("head.conv_pre.weight_v"),
        "use_template": size.count("head.noise_convs") > 0,
        "pre_conv_kernel_size": size("head.conv_pre.weight_v", 2),
        "post_conv_kernel_size": size("head.conv_post.weight_v", 2),
    }
    if _WINDOW in size.tensors:
        derived["win_length"] = size(_WINDOW)
    if _FILTERS in size.tensors:
        derived |= {"n_fft": 2 * (size(_FILTERS) - 1), "n_mels": size(_FILTERS, 1)}
    return derived


def _defaults(derived: dict[str, Any]) -> dict[str, Any]:
    rates = [max(kernel // 2, 1) for kernel in derived["upsample_kernel_sizes"]]
    return {
        "upsample_rates": rates,
        "hop_length": math.prod(rates),
        "resblock_dilation_sizes": [[1, 3, 5] for _ in derived["resblock_kernel_sizes"]],
        "drop_path_rate": 0.0,
        "sampling_rate": 44100,
        "n_fft": 2048,
        "win_length": 2048,
        "n_mels": derived["input_channels"],
        "f_min": 40,
        "f_max": 16000,
    }


def _names(size: Sizes) -> list[str]:
    names = layers("backbone.norm", *(f"head.noise_convs.{n}" for n in range(size.count("head.noise_convs"))))
    for n in range(size.count("backbone.stages")):
        names += layers(f"backbone.channel_layers.{n}.0", f"backbone.channel_layers.{n}.1")
        for block in (f"backbone.stages.{n}.{k}" for k in range(size.count(f"backbone.stages.{n}"))):
            names += [f"{block}.gamma", *layers(*(f"{block}.{p}" for p in ("dwconv", "norm", "pwconv1", "pwconv2")))]
    convs = ["head.conv_pre", "head.conv_post", *(f"head.ups.{n}" for n in range(size.count("head.ups")))]
    for n in range(size.count("head.resblocks")):
        convs += [f"head.resblocks.{n}.convs{half}.{k}" for half in (1, 2) for k in range(3)]
    return names + layers(*convs, parts=("weight_g", "weight_v", "bias"))


VOCODER = Component(
    "music_vocoder",
    "ADaMoSHiFiGANV1",
    r"backbone\.channel_layers\.\d+\.\d\.weight",
    r"backbone|head|mel_transform",
    _derive,
    _defaults,
    _names,
    (_WINDOW, _FILTERS),
)
