"""The converter's process. It does the jobs on its standard input until that ends."""

import gc
import json
import os
import sys
from dataclasses import asdict

from portamento.backends.litert.converter.job import ConverterJob, Reply
from portamento.errors import first_line, raise_if_out_of_memory


def _answer(job: ConverterJob) -> Reply:
    try:
        from portamento.backends.litert.converter.converting import convert
    except Exception as error:  # beside another torch or JAX than it was made for, it may raise anything
        raise_if_out_of_memory(error)
        return Reply("extra", first_line(error))
    if not gc.get_freeze_count():
        gc.freeze()  # or every collection goes through all that torch and JAX have imported
    return convert(job)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # native code prints there too
    for line in sys.stdin:
        try:
            reply = _answer(ConverterJob(**json.loads(line)))
        except MemoryError as error:
            reply = Reply("memory", str(error))
        except OSError as error:
            reply = Reply("disk", str(error))
        print(json.dumps(asdict(reply)), file=replies, flush=True)


if __name__ == "__main__":
    main()
