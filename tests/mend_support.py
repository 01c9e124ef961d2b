"""What the tests of --fix share."""

from pathlib import Path

import portamento


def contents(path):
    """The bytes of a file, or of every file in a folder."""
    files = [path] if path.is_file() else sorted(one for one in path.rglob("*") if one.is_file())
    return {str(one.relative_to(path)): one.read_bytes() for one in files}


def mend(reference, port, output, *inputs, **options):
    """The verdict's `fix`, for a port that fails and whose files must stay as they are."""
    before = contents(port) if isinstance(port, Path) else None
    verdict = portamento.verify(reference, port, *inputs, fix=output, **{"vary": "none"} | options)
    assert verdict.passed is False
    assert before is None or contents(port) == before
    assert not list(output.parent.glob(".*"))
    return verdict.fix


def changed(fix):
    return {change.name or change.file for change in fix.changes}
