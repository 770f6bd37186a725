"""Writes `frozen/` anew from a release. Run it with a Python that has that release installed:

    python tests/released/freeze.py SOURCE_OF_THE_RELEASE

`make freeze-release` does so for this checkout. Nothing in `frozen/` is edited by hand.
"""

import json
import re
import shutil
import sys
import textwrap
from pathlib import Path

import momentum
import surface
import torch

FROZEN = Path(__file__).with_name("frozen")
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def freeze_names():
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in sorted(surface.public_names().items())]
    (FROZEN / "names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def freeze_manual(source):
    (FROZEN / "manual").mkdir()
    for page in [source / "README.md", *source.glob("docs/*.md")]:
        for number, block in enumerate(BLOCK.finditer(page.read_text()), start=1):
            (FROZEN / "manual" / f"{page.stem.lower()}_{number}.py").write_text(textwrap.dedent(block[2]))


def freeze_optimizer_state():
    weight, state = momentum.step()
    assert weight == [0, 0], weight
    torch.save(state, FROZEN / "optimizer_state.pt")


def freeze_programs(source):
    shutil.copy(source / "examples/parameter_server.py", FROZEN)
    shutil.copytree(source / "crates/farcall-tests/src", FROZEN / "rust/worker")
    shutil.copytree(source / "crates/farcall-tests/tests/extensions", FROZEN / "rust/extensions")


def main(source):
    shutil.rmtree(FROZEN, ignore_errors=True)
    FROZEN.mkdir()
    freeze_names()
    freeze_manual(source)
    freeze_optimizer_state()
    freeze_programs(source)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
