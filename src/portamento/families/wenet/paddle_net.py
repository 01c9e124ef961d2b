"""The whole model in Paddle, with the same methods and results as the one in `torch_net`."""

import math

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from portamento.families.wenet.config import IGNORE, Config
from portamento.families.wenet.paddle_layers import DecoderLayer, EncoderLayer, GlobalCmvn, Subsampling, scaled


class Encoder(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.global_cmvn = GlobalCmvn(config.mels) if config.cmvn else nn.Identity()
        self.embed = Subsampling(config)
        self.encoders = nn.LayerList([EncoderLayer(config) for _ in range(config.encoder.layers)])
        self.after_norm = nn.LayerNorm(config.width, config.encoder.eps)

    def _positions(self, start: int, count: int, dtype: paddle.dtype) -> Tensor | None:
        table = self.config.sinusoids(start, count) * (self.config.positions != "no_pos")
        return self.embed.dropout(paddle.to_tensor(table, dtype)) if self.config.relative else None

    def forward(
        self, feats: Tensor, lengths: Tensor, chunk_size: int | None = None, left_chunks: int = -1
    ) -> tuple[Tensor, Tensor]:
        x = self.embed(self.global_cmvn(feats))
        mask = valid = paddle.arange(x.shape[1]) < self.config.valid_frames(lengths.astype("int64")).reshape([-1, 1, 1])
        if (chunks := self.config.chunk_mask(x.shape[1], chunk_size, left_chunks, self.training)) is not None:
            mask = paddle.logical_and(valid, paddle.to_tensor(chunks))
        positions = self._positions(0, x.shape[1], x.dtype)
        for layer in self.encoders:
            x, _, _ = layer(x, mask, positions, valid)
        return self.after_norm(x) if self.config.encoder.norm_first else x, valid

    def forward_chunk(
        self,
        chunk: Tensor,
        offset: int,
        required_cache_size: int,
        att_cache: Tensor | None = None,
        cnn_cache: Tensor | None = None,
        att_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = self.embed(self.global_cmvn(chunk), offset)
        past = 0 if att_cache is None else att_cache.shape[2]
        total = past + x.shape[1]
        att_mask = None if att_mask is None or 0 in att_mask.shape else att_mask[:, :, :total]
        positions, keys, frames = self._positions(offset - past, total, x.dtype), [], []
        for n, layer in enumerate(self.encoders):
            caches = (
                att_cache[n : n + 1] if att_cache is not None and past else None,
                cnn_cache[n] if cnn_cache is not None and 0 not in cnn_cache.shape else None,
            )
            x, new_keys, new_frames = layer(x, att_mask, positions, None, caches)
            keys.append(new_keys)
            frames.append(new_frames)
        kept = total if required_cache_size < 0 else min(required_cache_size, total)
        history = (
            paddle.stack(frames)
            if self.config.history
            else paddle.zeros([len(frames), 1, self.config.width, 0], x.dtype)
        )
        return (
            self.after_norm(x) if self.config.encoder.norm_first else x,
            paddle.concat(keys)[:, :, total - kept :],
            history,
        )


class Decoder(nn.Layer):
    def __init__(self, config: Config, layers: int) -> None:
        super().__init__()
        stack = config.decoder
        assert stack is not None
        self.config, self.norm_first, self.dropout = config, stack.norm_first, nn.Dropout(stack.position_dropout)
        self.embed = nn.Sequential(nn.Embedding(config.units, config.width))
        self.decoders = nn.LayerList([DecoderLayer(config.width, stack) for _ in range(layers)])
        self.after_norm = nn.LayerNorm(config.width, stack.eps)
        self.output_layer = nn.Linear(config.width, config.units)

    def forward(self, tokens: Tensor, lengths: Tensor, memory: Tensor, valid: Tensor | None) -> Tensor:
        steps = paddle.arange(tokens.shape[1])
        mask = paddle.logical_and(steps <= steps.unsqueeze(1), steps < lengths.astype("int64").reshape([-1, 1, 1]))
        x = scaled(self.embed(tokens), self.config.width**0.5)
        x = self.dropout(x + paddle.to_tensor(self.config.sinusoids(0, tokens.shape[1]), x.dtype))
        for layer in self.decoders:
            x = layer(x, mask, memory, valid)
        return self.output_layer(self.after_norm(x) if self.norm_first else x)


class Ctc(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ctc_lo = nn.Linear(config.width, config.units)

    def forward(self, hidden: Tensor) -> Tensor:
        return log_softmax(self.ctc_lo(hidden)).astype(hidden.dtype)


def log_softmax(logits: Tensor) -> Tensor:
    """In float64. On a CPU, Paddle's own clips at -64, and its float32 sums over thousands of units drift."""
    wide = logits.astype("float64")
    return wide - paddle.logsumexp(wide, axis=-1, keepdim=True)


class AsrModel(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.encoder, self.ctc = config, Encoder(config), Ctc(config)
        decoders = {path.partition(".")[2]: Decoder(config, layers) for path, layers in config.decoders().items()}
        self.decoder = decoders[""] if "" in decoders else nn.LayerDict(decoders)

    def decode(
        self, targets: Tensor, lengths: Tensor, memory: Tensor, valid: Tensor | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        decoders = [self.decoder] if isinstance(self.decoder, Decoder) else list(self.decoder.values())
        results = []
        for reverse, decoder in enumerate(decoders[: 2 if self.config.reverse_weight else 1]):
            fed, answers = map(
                paddle.to_tensor, self.config.decoder_targets(targets.numpy(), lengths.numpy(), bool(reverse))
            )
            results.append((decoder(fed, lengths + 1, memory, valid), answers))
        return results

    def _smoothed_loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        """The Kullback-Leibler divergence from the smoothed answers, without building them."""
        right, other = 1 - self.config.smoothing, self.config.smoothing / (self.config.units - 1)
        entropy = -sum(total * math.log(each) for total, each in ((right, right), (1 - right, other)) if each)
        log_probs, counted = log_softmax(logits), (answers != IGNORE).astype("float64")
        chosen = paddle.take_along_axis(log_probs, answers.clip(min=0).unsqueeze(-1), axis=-1, broadcast=False).squeeze(
            -1
        )
        each_step = -(right - other) * chosen - other * log_probs.sum(axis=-1) - entropy
        total = (each_step * counted).sum() / (counted.sum() if self.config.normalise_length else len(logits))
        return total.astype(logits.dtype)

    def forward(
        self,
        feats: Tensor,
        feats_lengths: Tensor,
        targets: Tensor | None = None,
        target_lengths: Tensor | None = None,
        chunk_size: int | None = None,
        left_chunks: int = -1,
    ) -> dict[str, Tensor]:
        config = self.config
        hidden, valid = self.encoder(feats, feats_lengths, chunk_size, left_chunks)
        log_probs = self.ctc(hidden)
        outputs = {"ctc_log_probs": log_probs, "encoder_out": hidden}
        if targets is None or target_lengths is None:
            return outputs
        labels, frames = targets.clip(min=0).astype("int32"), valid.astype("int64").sum(axis=[1, 2])
        # In float64: warp-ctc's float32 gradients are a hundred times noisier than torch's.
        by_time = log_probs.transpose([1, 0, 2]).astype("float64")
        losses = functional.ctc_loss(by_time, labels, frames, target_lengths.astype("int64"), config.blank, "none")
        outputs["loss"] = outputs["loss_ctc"] = losses.mean().astype(log_probs.dtype)
        if decoded := self.decode(targets, target_lengths, hidden, valid):
            (logits, answers), *backwards = decoded
            attention = (1 - config.reverse_weight) * self._smoothed_loss(logits, answers)
            outputs["decoder_logits"] = logits
            for result in backwards:
                outputs["r_decoder_logits"] = result[0]
                attention += config.reverse_weight * self._smoothed_loss(*result)
            outputs["loss_att"] = attention
            outputs["loss"] = config.ctc_weight * outputs["loss_ctc"] + (1 - config.ctc_weight) * attention
            outputs["accuracy"] = (logits.argmax(axis=-1) == answers).astype("float32").sum() / (
                answers != IGNORE
            ).astype("float32").sum()
        return outputs
