"""Masks, drawn noise and state."""

import torch
from torch import nn
from torch.nn import functional as F

from .models import BANDS, Tdnn, features, padded, real_frames
from .port import Cases, Port, distance, normal, rewritten, right, seeded, wrong

CASES = Cases()


class Attention(nn.Module):
    heads = 2

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(BANDS, 3 * BANDS)
        self.out = nn.Linear(BANDS, BANDS)

    def attend(self, q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep[:, None, None])

    def forward(self, x, lengths):
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = self.attend(q, k, v, real_frames(x, lengths))
        return x + self.out(mixed.transpose(1, 2).flatten(2))


@CASES.add
def mask_tiled_over_heads() -> Port:
    """With heads merged into the batch, `repeat` for `repeat_interleave` gives some heads another item's mask."""

    class Ported(Attention):
        def attend(self, q, k, v, keep):
            merged = [part.flatten(0, 1) for part in (q, k, v)]
            mask = keep.repeat(self.heads, 1)[:, None]
            return F.scaled_dot_product_attention(*merged, mask).unflatten(0, (-1, self.heads))

    reference = seeded(Attention)
    return wrong(reference, rewritten(reference, Ported), padded(36, 33))


@CASES.add
def right_additive_mask() -> Port:
    """The porter wrote attention out, and adds the lowest float to the scores of padded frames."""

    class Ported(Attention):
        def attend(self, q, k, v, keep):
            penalty = (~keep).to(q.dtype) * torch.finfo(q.dtype).min
            scores = q @ k.mT / q.shape[-1] ** 0.5 + penalty[:, None, None]
            return scores.softmax(-1) @ v

    reference = seeded(Attention)
    return right(reference, rewritten(reference, Ported), padded(36, 21, 9))


@CASES.add
def deviation_pooled_over_padding() -> Port:
    """In an x-vector's pooling, the porter masked the mean and not the deviation."""

    class XVector(Tdnn):
        def deviation(self, centred, weights):
            return (centred.square() * weights).sum(1).add(1e-5).sqrt()

        def forward(self, x, lengths):
            hidden = self.encode(x)
            weights = (real_frames(x, lengths) / lengths[:, None])[..., None]
            mean = (hidden * weights).sum(1)
            return self.head(mean + self.deviation(hidden - mean[:, None], weights))

    class Ported(XVector):
        def deviation(self, centred, weights):
            return centred.square().mean(1).add(1e-5).sqrt()

    reference = seeded(XVector)
    return wrong(reference, rewritten(reference, Ported), padded(36, 31))


class Variational(nn.Module):
    """The bottleneck of an audio autoencoder, which samples its latent."""

    def __init__(self) -> None:
        super().__init__()
        self.moments = nn.Linear(BANDS, 16)
        self.decoder = nn.Sequential(nn.Linear(8, 24), nn.ELU(), nn.Linear(24, BANDS))

    def sample(self, mean, log_variance):
        return mean + torch.randn_like(mean) * (0.5 * log_variance).exp()

    def forward(self, x):
        mean, log_variance = self.moments(x).chunk(2, -1)
        return self.decoder(self.sample(mean, log_variance - 4))


@CASES.add
def variance_taken_for_deviation() -> Port:
    """The porter scales the drawn noise by the variance."""

    class Ported(Variational):
        def sample(self, mean, log_variance):
            return mean + torch.randn_like(mean) * log_variance.exp()

    reference = seeded(Variational)
    return wrong(reference, rewritten(reference, Ported), (features(),))


@CASES.add
def right_noise_drawn_by_shape() -> Port:
    """The porter draws the same noise with `randn`, and applies it in one fused step."""

    class Ported(Variational):
        def sample(self, mean, log_variance):
            noise = torch.randn(mean.shape, dtype=mean.dtype)
            return torch.addcmul(mean, log_variance.exp().sqrt(), noise)

    reference = seeded(Variational)
    return right(reference, rewritten(reference, Ported), (features(),))


@CASES.add
def prenet_dropout_turned_off() -> Port:
    """Tacotron's prenet drops units at inference too. The porter took that for a mistake."""
    from torchaudio.models.tacotron2 import _Prenet

    class Ported(_Prenet):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x).relu()
            return x

    reference = seeded(_Prenet, BANDS, [24, 24])
    return wrong(reference, rewritten(reference, Ported), (features(),))


@CASES.add
def conv_cache_read_backwards() -> Port:
    """The porter reads a streaming convolution's cache newest first, which the first chunk's zeros hide."""

    class Streaming(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv = nn.Conv1d(BANDS, 16, 5)
            self.head = nn.Linear(16, 6)

        def forward(self, x, cache):
            joined = torch.cat([cache, x], 1)
            return self.head(F.silu(self.conv(joined.mT)).mT), joined[:, -4:]

    class Ported(Streaming):
        def forward(self, x, cache):
            return super().forward(x, cache.flip(1))

    reference = seeded(Streaming)
    chunk = features(1, 16)
    at_rest = (chunk, torch.zeros(1, 4, BANDS))
    return wrong(reference, rewritten(reference, Ported), at_rest, (chunk, normal(1, 4, BANDS, seed=5)))


@CASES.add
def mean_cached_from_the_first_utterance() -> Port:
    """The porter computes the cepstral mean once and keeps it, so only a second, different call shows it."""

    class Normalised(Tdnn):
        def forward(self, x):
            return super().forward(x - x.mean(1, keepdim=True))

    class Ported(Tdnn):
        mean = None

        def forward(self, x):
            if self.mean is None or len(self.mean) != len(x):
                self.mean = x.mean(1, keepdim=True)
            return super().forward(x - self.mean)

    reference = seeded(Normalised)
    inputs = (features(),)

    def apart() -> float:
        used = rewritten(reference, Ported)
        used(*inputs)
        return distance(reference, used, (normal(2, 36, BANDS, seed=5),))

    return Port(reference, rewritten(reference, Ported), inputs, False, apart)
