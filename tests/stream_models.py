"""Small offline models, and their twins that take a stream a step at a time."""

import copy
import warnings

import torch
from torch import nn
from torch.nn import functional

FEATURES, WIDTH, CHUNK = 6, 8, 4
STATE = {"first": "first_out", "second": "second_out", "h": "h_out"}


def seeded(kind, *arguments):
    torch.manual_seed(0)
    model = kind(*arguments).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.35)
    return model


def signal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def export(model, path, inputs, outputs, free=None):
    """`inputs` are examples by name, and `free` gives the free axes of each."""
    axes = {name: {axis: f"{name}_{axis}" for axis in own} for name, own in (free or {}).items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes,
            dynamo=False,
        )
    model.eval()
    return path


class Offline(nn.Module):
    """(batch, time, features) in and out: two causal convs and a GRU."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(FEATURES, WIDTH)
        self.conv1 = nn.Conv1d(WIDTH, WIDTH, 3)
        self.conv2 = nn.Conv1d(WIDTH, WIDTH, 3)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        x = self.project(x).transpose(1, 2)
        x = self.conv1(functional.pad(x, (2, 0))).relu()
        x = self.conv2(functional.pad(x, (2, 0))).tanh()
        return self.head(self.gru(x.transpose(1, 2))[0])


class Step(nn.Module):
    def __init__(self, offline, fault=""):
        super().__init__()
        for name, layer in copy.deepcopy(offline).named_children():
            self.add_module(name, layer)
        self.fault = fault
        self.eval()

    def forward(self, x, first, second, h):
        fault = self.fault
        one = torch.cat([first, self.project(x).transpose(1, 2)], 2)
        x = self.conv1(one).relu()
        two = torch.cat([second, x], 2)
        x = self.conv2(two).tanh()
        x, new_h = self.gru(x.transpose(1, 2), h * 0 if fault == "h ignored" else h)
        new_first, new_second = one[..., -2:], two[..., -2:]
        states = {
            "first zeros": (new_first * 0, new_second, new_h),
            "second stale": (new_first, second + 0, new_h),
            "h stale": (new_first, new_second, h + 0),
            "exchanged": (new_second, new_first, new_h),
            "first shifted": (one[..., -3:-1], new_second, new_h),
            "second from the wrong end": (new_first, two[..., 2:4], new_h),
            "h halved": (new_first, new_second, new_h / 2),
        }
        return self.head(x), *states.get(fault, (new_first, new_second, new_h))


def step_inputs(chunk=CHUNK):
    states = {"first": torch.zeros(1, WIDTH, 2), "second": torch.zeros(1, WIDTH, 2), "h": torch.zeros(1, 1, WIDTH)}
    return {"x": signal(1, chunk, FEATURES)} | states


class Late(Step):
    """Holds back its input, or its output, by as many frames as `held` has."""

    def __init__(self, offline, where, fault=""):
        super().__init__(offline, fault)
        self.where = where

    def forward(self, x, first, second, h, held):
        frames = x.shape[1]
        if self.where == "input":
            queue = torch.cat([held, x], 1)
            return *super().forward(queue[:, :frames], first, second, h), queue[:, frames:]
        y, *states = super().forward(x, first, second, h)
        queue = torch.cat([held, y], 1)
        return queue[:, :frames], *states, queue[:, frames:]


class Centred(nn.Module):
    """(batch, features, time): two convs that each look one frame ahead."""

    def __init__(self, padding="zeros"):
        super().__init__()
        self.conv1 = nn.Conv1d(FEATURES, WIDTH, 3, padding=1)
        self.conv2 = nn.Conv1d(WIDTH, 5, 3, padding=1, padding_mode=padding)

    def forward(self, x):
        return self.conv2(self.conv1(x).tanh())


class CentredStep(Step):
    def __init__(self, offline):
        super().__init__(offline)
        for conv in self.children():
            conv.padding, conv.padding_mode = (0,), "zeros"

    def forward(self, x, first, second):
        one = torch.cat([first, x], 2)
        two = torch.cat([second, self.conv1(one).tanh()], 2)
        return self.conv2(two), one[..., -2:], two[..., -2:]


class Detector(nn.Module):
    """(batch, samples) to one score for each 64 of them, from windows of 96."""

    def __init__(self, context=32):
        super().__init__()
        self.context = context
        self.frames = nn.Conv1d(1, WIDTH, 96, stride=64)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, audio):
        x = self.frames(functional.pad(audio, (self.context, 0))[:, None]).tanh()
        return self.head(self.lstm(x.transpose(1, 2))[0]).sigmoid()[..., 0]


class DetectorStep(Step):
    """Its caller overlaps the windows. The LSTM's two states are stacked in one."""

    def forward(self, audio, state, sr):
        x = self.frames(audio[:, None] * (sr / 16_000)).tanh()
        x, (h, c) = self.lstm(x.transpose(1, 2), (state[:1], state[1:]))
        states = {"exchanged": [c, h], "c stale": [h, state[1:]], "c halved": [h, c / 2]}
        return self.head(x[:, 0]).sigmoid()[:, 0], torch.cat(states.get(self.fault, [h, c]))


class Attention(nn.Module):
    """(batch, time, features), causal, and with a speaker's vector added."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(FEATURES, WIDTH), nn.Linear(FEATURES, WIDTH)
        self.softmax = nn.Softmax(-1)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x, speaker):
        return attended(self, x, self.key(x), speaker)


def attended(model, x, keys, speaker):
    places = torch.arange(keys.shape[1])
    later = places[None] > places[-x.shape[1] :, None]
    scores = (model.query(x) @ keys.transpose(1, 2)).masked_fill(later, -1e9)
    return model.head(model.softmax(scores) @ keys + speaker[:, None])


class AttentionStep(Step):
    def forward(self, x, speaker, past):
        keys = torch.cat([past, self.key(x)], 1)
        kept = {"stale": past + 0, "short": keys[:, -100:]}
        return attended(self, x, keys, speaker), kept.get(self.fault, keys)


class Recurrent(nn.Module):
    """It returns its last state too."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(FEATURES, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        x, h = self.gru(x)
        return self.head(x), h


class FrameStep(Step):
    """(batch, features) in: one frame, with no time axis."""

    def forward(self, x, h=None):
        x, h = self.gru(x[:, None], h)
        return self.head(x[:, 0]), h


class Enhancer(nn.Module):
    """(batch, samples) in and out, with a batch norm that an exporter folds."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Conv1d(1, WIDTH, 32, stride=16)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.decode = nn.ConvTranspose1d(WIDTH, 1, 32, stride=16, bias=False)

    def forward(self, audio):
        x = self.norm(self.encode(functional.pad(audio, (16, 0))[:, None])).relu()
        x = self.lstm(x.permute(2, 0, 1))[0]
        return self.decode(x.permute(1, 2, 0))[:, 0, :-16]


class EnhancerStep(Step):
    def forward(self, audio, tail, memory, overlap):
        samples = torch.cat([tail, audio], 1)
        x = self.norm(self.encode(samples[:, None])).relu()
        x, memory = self.lstm(x.permute(2, 0, 1), memory)
        y = self.decode(x.permute(1, 2, 0))[:, 0]
        y = torch.cat([y[:, :16] + overlap, y[:, 16:]], 1)
        return y[:, :-16], tail + 0 if self.fault == "stale" else samples[:, -16:], memory, y[:, -16:]
