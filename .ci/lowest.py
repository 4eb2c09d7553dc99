"""Print each lower bound in pyproject.toml as a pin, or the bound of the one name that is given."""

import re
import sys
import tomllib
from pathlib import Path


def bounds(project: dict) -> dict[str, str]:
    extras = project["optional-dependencies"].values()
    needs = [*project["dependencies"], *(need for extra in extras for need in extra)]
    found = (re.match(r"([\w.-]+)(?:\[.*\])? *>= *([\d.]+)", need) for need in needs)
    return {match[1]: match[2] for match in found if match}


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    pins = bounds(project)
    if sys.argv[1:]:
        print((pins | {"python": project["requires-python"].removeprefix(">=")})[sys.argv[1]])
    else:
        print(*(f"{name}=={version}" for name, version in pins.items()), sep="\n")
