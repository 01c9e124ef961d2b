"""One module a task: how its outputs are decoded and judged, and what counts as its cost."""

from portamento.tasks.ctc import Ctc
from portamento.tasks.signal import Signal

CTC, SIGNAL = Ctc(), Signal()
TASKS = {task.name: task for task in (CTC, SIGNAL)}
