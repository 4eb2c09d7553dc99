"""The programs that some tests drive. In CI a missing one fails; elsewhere its tests skip."""

import os
import shutil
from pathlib import Path

import pytest
from fast_suite import require_slow

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
AZURITE = Path(__file__).parents[2] / ".venv" / "azurite" / "node_modules" / ".bin"


def program(*names):
    require_slow(names[0])
    search = os.pathsep.join([str(TOOLS), str(AZURITE), os.environ["PATH"]])
    for name in names:
        if found := shutil.which(name, path=search):
            return found
    message = f"{names[0]} is not installed: see .ci/install-programs"
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
