"""NeMo's Conformer and its heads in PyTorch, under the canonical names."""

import math

import torch
from torch import Tensor, nn

from portamento.families.parakeet.config import NORM_EPS, Config, EncoderConfig, TransducerHead

_HIDDEN_SCORE = -10_000.0


def real_frames(lengths: Tensor, frames: int) -> Tensor:
    """(batch, frames), true where an item is no padding."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


class Subsampling(nn.Module):
    def __init__(self, sizes: EncoderConfig, mels: int) -> None:
        super().__init__()
        self.conv = nn.ModuleList()
        for conv in sizes.convs:
            inputs = sizes.channels if conv.index else 1
            if conv.kind == "pointwise":
                self.conv.append(nn.Conv2d(inputs, sizes.channels, 1))
            else:
                groups = inputs if conv.kind == "depthwise" else 1
                self.conv.append(nn.Conv2d(inputs, sizes.channels, 3, stride=2, padding=1, groups=groups))
            if conv.kind != "depthwise":
                self.conv.append(nn.ReLU())
        self.out = nn.Linear(sizes.channels * sizes.subsampled(mels), sizes.width)

    def forward(self, feats: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = feats[:, None]  # (batch, channels, frames, bins)
        for layer in self.conv:
            if isinstance(layer, nn.Conv2d) and layer.stride[0] == 2:
                x = x * real_frames(lengths, x.shape[2])[:, None, :, None]
                lengths = (lengths + 1) // 2
            x = layer(x)
        return self.out(x.transpose(1, 2).flatten(2)), lengths


def relative_positions(like: Tensor) -> Tensor:
    """(1, 2 * frames - 1, width), for the distances from frames - 1 down to 1 - frames."""
    _, frames, width = like.shape
    distances = torch.arange(frames - 1, -frames, -1, dtype=torch.float32, device=like.device)
    steps = torch.arange(0, width, 2, dtype=torch.float32, device=like.device)
    angles = distances[:, None] * torch.exp(steps * -(math.log(10_000) / width))
    return torch.stack([angles.sin(), angles.cos()], dim=-1).reshape(1, -1, width).to(like.dtype)


class Attention(nn.Module):
    def __init__(self, sizes: EncoderConfig) -> None:
        super().__init__()
        width = sizes.width
        self.heads = sizes.heads
        self.linear_q = nn.Linear(width, width, sizes.biases)
        self.linear_k = nn.Linear(width, width, sizes.biases)
        self.linear_v = nn.Linear(width, width, sizes.biases)
        self.linear_pos = nn.Linear(width, width, bias=False)
        self.linear_out = nn.Linear(width, width, sizes.biases)
        self.pos_bias_u = nn.Parameter(torch.zeros(sizes.heads, width // sizes.heads))
        self.pos_bias_v = nn.Parameter(torch.zeros(sizes.heads, width // sizes.heads))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        query, key, value = (self._by_head(linear(x)) for linear in (self.linear_q, self.linear_k, self.linear_v))
        by_content = (query + self.pos_bias_u[:, None]) @ key.mT
        by_distance = (query + self.pos_bias_v[:, None]) @ self._by_head(self.linear_pos(positions)).mT
        frames = torch.arange(x.shape[1], device=x.device)
        rows = x.shape[1] - 1 - frames[:, None] + frames  # of the table, for each query and key
        scores = (by_content + by_distance.gather(-1, rows.expand_as(by_content))) / math.sqrt(query.shape[-1])
        hidden = ~real[:, None, None]
        weights = scores.masked_fill(hidden, _HIDDEN_SCORE).softmax(dim=-1).masked_fill(hidden, 0.0)
        return self.linear_out((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, sizes: EncoderConfig) -> None:
        super().__init__()
        self.linear1 = nn.Linear(sizes.width, sizes.hidden, sizes.biases)
        self.linear2 = nn.Linear(sizes.hidden, sizes.width, sizes.biases)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(nn.functional.silu(self.linear1(x)))


class Convolution(nn.Module):
    def __init__(self, sizes: EncoderConfig) -> None:
        super().__init__()
        width, kernel = sizes.width, sizes.kernel
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1, bias=sizes.biases)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width, bias=sizes.biases)
        self.batch_norm = (nn.BatchNorm1d if sizes.conv_norm == "batch_norm" else nn.LayerNorm)(width, NORM_EPS)
        self.pointwise_conv2 = nn.Conv1d(width, width, 1, bias=sizes.biases)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        x = nn.functional.glu(self.pointwise_conv1(x.mT), dim=1)  # (batch, width, frames)
        x = self.depthwise_conv(x.masked_fill(~real[:, None], 0.0))
        x = self.batch_norm(x.mT).mT if isinstance(self.batch_norm, nn.LayerNorm) else self.batch_norm(x)
        return self.pointwise_conv2(nn.functional.silu(x)).mT


class Block(nn.Module):
    def __init__(self, sizes: EncoderConfig) -> None:
        super().__init__()
        self.norm_feed_forward1 = nn.LayerNorm(sizes.width, NORM_EPS)
        self.feed_forward1 = FeedForward(sizes)
        self.norm_self_att = nn.LayerNorm(sizes.width, NORM_EPS)
        self.self_attn = Attention(sizes)
        self.norm_conv = nn.LayerNorm(sizes.width, NORM_EPS)
        self.conv = Convolution(sizes)
        self.norm_feed_forward2 = nn.LayerNorm(sizes.width, NORM_EPS)
        self.feed_forward2 = FeedForward(sizes)
        self.norm_out = nn.LayerNorm(sizes.width, NORM_EPS)

    def forward(self, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        x = x + 0.5 * self.feed_forward1(self.norm_feed_forward1(x))
        x = x + self.self_attn(self.norm_self_att(x), positions, real)
        x = x + self.conv(self.norm_conv(x), real)
        x = x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x))
        return self.norm_out(x)


class Conformer(nn.Module):
    def __init__(self, sizes: EncoderConfig, mels: int) -> None:
        super().__init__()
        self.scale = math.sqrt(sizes.width) if sizes.scales_input else 1.0
        self.pre_encode = Subsampling(sizes, mels)
        self.layers = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))

    def forward(self, feats: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, frames, mels) to (batch, fewer frames, width), with each item's frames."""
        x, lengths = self.pre_encode(feats, lengths)
        x = x * self.scale
        positions, real = relative_positions(x), real_frames(lengths, x.shape[1])
        for layer in self.layers:
            x = layer(x, positions, real)
        return x, lengths


class CtcHead(nn.Module):
    def __init__(self, width: int, labels: int) -> None:
        super().__init__()
        self.decoder_layers = nn.Sequential(nn.Conv1d(width, labels, 1))

    def forward(self, encoded: Tensor) -> Tensor:
        return self.decoder_layers(encoded.mT).mT.log_softmax(dim=-1)


class Recurrence(nn.Module):
    def __init__(self, head: TransducerHead) -> None:
        super().__init__()
        self.lstm = nn.LSTM(head.width, head.width, head.layers, batch_first=True)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        predicted, state = self.lstm(x, state)
        return predicted, state


class Predictor(nn.Module):
    def __init__(self, head: TransducerHead, labels: int) -> None:
        super().__init__()
        self.prediction = nn.ModuleDict({"embed": nn.Embedding(labels, head.width), "dec_rnn": Recurrence(head)})

    def forward(self, targets: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """From (batch, steps) to (batch, steps, width). A text starts with the blank, from a state of zeros."""
        predicted, state = self.prediction["dec_rnn"](self.prediction["embed"](targets), state)
        return predicted, state


class Joint(nn.Module):
    def __init__(self, head: TransducerHead, encoder_width: int, labels: int) -> None:
        super().__init__()
        self.enc = nn.Linear(encoder_width, head.joint_width)
        self.pred = nn.Linear(head.width, head.joint_width)
        activation = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}[head.activation]()
        last = nn.Linear(head.joint_width, labels + len(head.durations))
        self.joint_net = nn.Sequential(activation, nn.Identity(), last)

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Raw logits of (batch, frames, steps, labels and durations)."""
        return self.joint_net(self.enc(encoded)[:, :, None] + self.pred(predicted)[:, None])


class Parakeet(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        labels, width = config.pieces + 1, config.encoder.width
        self.encoder = Conformer(config.encoder, config.features.mels)
        self.ctc_decoder = CtcHead(width, labels) if config.ctc else None
        if config.transducer:
            self.decoder = Predictor(config.transducer, labels)
            self.joint = Joint(config.transducer, width, labels)

    def forward(self, feats: Tensor, feats_lengths: Tensor) -> dict[str, Tensor]:
        encoded, lengths = self.encoder(feats, feats_lengths)
        scores = {"ctc_log_probs": self.ctc_decoder(encoded)} if self.ctc_decoder else {}
        return scores | {"encoder_out": encoded, "encoder_lengths": lengths}
