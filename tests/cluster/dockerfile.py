"""What the Dockerfile says, for tests that have no engine to run it."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def steps(target):
    """(instruction, rest) for a stage, after those of the stages that it is built on."""
    stages, current = {}, []
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "FROM":
            base, _, name = rest.split()
            current = stages[name] = list(stages.get(base, []))
        elif instruction.isupper():
            current.append((instruction, rest))
    return stages[target]


def values(target, instruction):
    return [rest for each, rest in steps(target) if each == instruction]


def entrypoint(target):
    return json.loads(values(target, "ENTRYPOINT")[-1])


def environment(target):
    return dict(pair.split("=", 1) for rest in values(target, "ENV") for pair in rest.split())
