"""The whole model in PyTorch: encoder, CTC head, decoders and joint loss. It trains and it streams."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from portamento.families.wenet.config import IGNORE, Config
from portamento.families.wenet.torch_layers import DecoderLayer, EncoderLayer, GlobalCmvn, Subsampling


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.global_cmvn = GlobalCmvn(config.mels) if config.cmvn else nn.Identity()
        self.embed = Subsampling(config)
        self.encoders = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder.layers))
        self.after_norm = nn.LayerNorm(config.width, config.encoder.eps)

    def positions(self, like: Tensor, start: int, count: int) -> Tensor | None:
        if not self.config.relative:
            return None
        return self.embed.dropout(
            like.new_tensor(self.config.sinusoids(start, count) * (self.config.positions != "no_pos"))
        )

    def _finish(self, x: Tensor) -> Tensor:
        return self.after_norm(x) if self.config.encoder.norm_first else x

    def forward(
        self, feats: Tensor, lengths: Tensor, chunk_size: int | None = None, left_chunks: int = -1
    ) -> tuple[Tensor, Tensor]:
        """(batch, time, mels) to (batch, frames, width), and a mask (batch, 1, frames) that is true on valid frames."""
        x = self.embed(self.global_cmvn(feats))
        frames = x.shape[1]
        valid = torch.arange(frames, device=x.device) < self.config.valid_frames(lengths)[:, None, None]
        chunks = self.config.chunk_mask(frames, chunk_size, left_chunks, self.training)
        mask, positions = valid if chunks is None else valid & valid.new_tensor(chunks), self.positions(x, 0, frames)
        for layer in self.encoders:
            x = layer(x, mask, positions, valid)[0]
        return self._finish(x), valid

    def forward_chunk(
        self,
        chunk: Tensor,
        offset: int,
        required_cache_size: int,
        att_cache: Tensor | None = None,
        cnn_cache: Tensor | None = None,
        att_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of a stream, as WeNet's method of this name. A negative cache size keeps everything.

        att_cache: (layers, heads, frames, key + value). cnn_cache: (layers, 1, width, history).
        """
        x = self.embed(self.global_cmvn(chunk), offset)
        cached = 0 if att_cache is None else att_cache.shape[2]
        positions, caches = self.positions(x, offset - cached, cached + x.shape[1]), []
        # The runtimes send a whole chunk's mask with a short last chunk too.
        att_mask = None if att_mask is None or not att_mask.numel() else att_mask[..., : cached + x.shape[1]]
        start = 0 if required_cache_size < 0 else max(cached + x.shape[1] - required_cache_size, 0)
        for n, layer in enumerate(self.encoders):
            keys = att_cache[n : n + 1] if att_cache is not None and cached else None
            x, keys, frames = layer(
                x,
                att_mask,
                positions,
                None,
                keys,
                cnn_cache[n] if cnn_cache is not None and cnn_cache.numel() else None,
            )
            caches.append((keys[0, :, start:], frames))
        return self._finish(x), torch.stack([keys for keys, _ in caches]), torch.stack([frames for _, frames in caches])


class Decoder(nn.Module):
    def __init__(self, config: Config, layers: int) -> None:
        super().__init__()
        assert config.decoder is not None
        self.config, self.norm_first = config, config.decoder.norm_first
        self.embed = nn.Sequential(nn.Embedding(config.units, config.width))
        self.dropout = nn.Dropout(config.decoder.position_dropout)
        self.decoders = nn.ModuleList(DecoderLayer(config.width, config.decoder) for _ in range(layers))
        self.after_norm = nn.LayerNorm(config.width, config.decoder.eps)
        self.output_layer = nn.Linear(config.width, config.units)

    def forward(self, tokens: Tensor, lengths: Tensor, memory: Tensor, valid: Tensor | None) -> Tensor:
        """(batch, steps) tokens, sos first, to (batch, steps, units) logits."""
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        mask = (steps <= steps[:, None]) & (steps < lengths[:, None, None])
        x = self.embed(tokens) * math.sqrt(self.config.width)
        x = self.dropout(x + x.new_tensor(self.config.sinusoids(0, len(steps))))
        for layer in self.decoders:
            x = layer(x, mask, memory, valid)
        return self.output_layer(self.after_norm(x) if self.norm_first else x)


class Ctc(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ctc_lo = nn.Linear(config.width, config.units)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.ctc_lo(hidden).log_softmax(-1)


class AsrModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.encoder, self.ctc = config, Encoder(config), Ctc(config)
        decoders = {path.partition(".")[2]: Decoder(config, layers) for path, layers in config.decoders().items()}
        self.decoder = decoders[""] if "" in decoders else nn.ModuleDict(decoders)

    def decode(
        self, targets: Tensor, lengths: Tensor, memory: Tensor, valid: Tensor | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """Logits and right answers, left to right and, if it has any weight, right to left."""
        results = []
        for reverse, path in enumerate(list(self.config.decoders())[: 2 if self.config.reverse_weight else 1]):
            arrays = self.config.decoder_targets(targets.cpu().numpy(), lengths.cpu().numpy(), bool(reverse))
            fed, answers = (torch.from_numpy(array).to(memory.device) for array in arrays)
            results.append((self.get_submodule(path)(fed, lengths + 1, memory, valid), answers))
        return results

    def _smoothed_loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        counted = answers != IGNORE
        log_probs = logits[counted].log_softmax(-1)
        wanted = torch.full_like(log_probs, self.config.smoothing / (self.config.units - 1))
        wanted.scatter_(1, answers[counted][:, None], 1 - self.config.smoothing)
        return functional.kl_div(log_probs, wanted, reduction="sum") / len(
            wanted if self.config.normalise_length else logits
        )

    def forward(
        self,
        feats: Tensor,
        feats_lengths: Tensor,
        targets: Tensor | None = None,
        target_lengths: Tensor | None = None,
        chunk_size: int | None = None,
        left_chunks: int = -1,
    ) -> dict[str, Tensor]:
        """`ctc_log_probs` and `encoder_out`; and with targets the decoders' logits, the losses and `accuracy`."""
        config = self.config
        hidden, valid = self.encoder(feats, feats_lengths, chunk_size, left_chunks)
        outputs = {"ctc_log_probs": self.ctc(hidden), "encoder_out": hidden}
        if targets is None or target_lengths is None:
            return outputs
        by_time, frames = outputs["ctc_log_probs"].transpose(0, 1), valid.sum((1, 2))
        total = functional.ctc_loss(by_time, targets.clamp(min=0), frames, target_lengths, config.blank, "sum", True)
        outputs["loss"] = outputs["loss_ctc"] = total / len(feats)
        if decoded := self.decode(targets, target_lengths, hidden, valid):
            outputs |= {
                name: logits for name, (logits, _) in zip(("decoder_logits", "r_decoder_logits"), decoded, strict=False)
            }
            shares = zip((1 - config.reverse_weight, config.reverse_weight), decoded, strict=False)
            outputs["loss_att"] = sum(share * self._smoothed_loss(*result) for share, result in shares)
            outputs["loss"] = config.ctc_weight * outputs["loss_ctc"] + (1 - config.ctc_weight) * outputs["loss_att"]
            logits, answers = decoded[0]
            outputs["accuracy"] = (logits.argmax(-1) == answers)[answers != IGNORE].float().mean()
        return outputs
