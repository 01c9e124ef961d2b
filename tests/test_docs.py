import re

from support import ROOT


def test_the_debugging_guide_prints_what_it_says(capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/debugging.md").read_text(), re.DOTALL))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)
