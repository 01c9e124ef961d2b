"""Print the core's dependencies as pip constraints, each at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

for requirement in tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["dependencies"]:
    name, version = re.match(r"([\w-]+)>=([\w.]+)", requirement).groups()
    print(f"{name}=={version}")
