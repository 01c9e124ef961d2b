"""Open a checkpoint as an artifact, and compare two by their settings alone."""

from portamento.formats.reading import open_checkpoint
from portamento.model import LoadOptions
from portamento.sources.source import take_from
from portamento.tasks import CTC
from portamento.verification.surroundings import check_surroundings


def opened(path):
    options = LoadOptions()
    source = take_from(open_checkpoint(path), options)
    family = source.family(options)
    return family.artifact(source.read(family, options))


def surroundings(reference, port):
    sides = opened(reference), opened(port)
    return check_surroundings(*(side.settings() for side in sides), tuple(side.model.front_end for side in sides))


def fault_between(reference, port):
    found = surroundings(reference, port)
    labels = CTC.judge("logits", [], opened(reference).model.vocabulary, opened(port).model.vocabulary).outcome
    return found.input.fault or labels.fault or found.decoding.fault
