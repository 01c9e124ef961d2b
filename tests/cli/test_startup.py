from support import FRAMEWORKS, without


def test_help_needs_no_framework():
    done = without((*FRAMEWORKS, "numpy"), "--help")
    assert done.returncode == 0 and "convert" in done.stdout, done.stderr
