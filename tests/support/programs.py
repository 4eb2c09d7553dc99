"""The programs that some tests drive. In CI a missing one fails; elsewhere its tests skip."""

import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
AZURITE = Path(__file__).parents[2] / ".venv" / "azurite" / "node_modules" / ".bin"


def program(*names):
    search = os.pathsep.join([str(TOOLS), str(AZURITE), os.environ["PATH"]])
    for name in names:
        if found := shutil.which(name, path=search):
            return found
    message = f"{names[0]} is not installed: see .ci/install-programs"
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
