"""Runs each fenced `python` block of the manual as a script. A fragment that cannot run is fenced as `py`."""

import functools
import multiprocessing
import os
import re
import sys
import textwrap
import types

import pytest

from farcall import rpc
from harness.paths import ROOT

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def snippets():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            # One that starts an interpreter imports torch afresh, however it is run.
            marks = [pytest.mark.slow] if "sys.executable" in block[2] else []
            yield pytest.param(textwrap.dedent(block[2]), id=f"{page.name}:{line}", marks=marks)


@pytest.fixture(params=snippets())
def script(request, tmp_path):
    path = tmp_path / "snippet.py"
    path.write_text(request.param)
    return path


def become(script):
    os.chdir(script.parent)
    multiprocessing.set_start_method("fork", force=True)
    rpc.launch = functools.partial(rpc.launch, start_method="fork")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, sys.argv = str(script), [str(script)]
    exec(compile(script.read_text(), script, "exec"), vars(main))


def test_a_snippet_runs_in_forked_processes(cluster, script):
    """Spares each process the import of torch, at the price of having the switch on already."""
    worker = cluster.worker()
    worker.start(become, script)
    worker.result(timeout=120)


@pytest.mark.slow
def test_a_snippet_runs_in_a_fresh_interpreter(cluster, script, monkeypatch):
    monkeypatch.delenv("FARCALL_SWITCH", raising=False)
    cluster.run(sys.executable, script, cwd=script.parent)
