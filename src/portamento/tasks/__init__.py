"""One module a task: how its outputs are decoded and judged, and what counts as its cost."""

from portamento.tasks.classes import Classes
from portamento.tasks.ctc import Ctc
from portamento.tasks.seq2seq import Seq2Seq
from portamento.tasks.signal import Signal
from portamento.tasks.transducer import Transducing

CTC, SEQ2SEQ, SIGNAL = Ctc(), Seq2Seq(), Signal()
CLASSES = Classes()
TRANSDUCER = Transducing()
TASKS = {task.name: task for task in (CLASSES, CTC, SEQ2SEQ, SIGNAL, TRANSDUCER)}
