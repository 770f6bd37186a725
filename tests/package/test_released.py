"""What the last release offered still works. `released/freeze.py` has recorded it in `released/frozen/`.

Its Rust programs are targets of `crates/farcall-tests`: `cargo test` runs its extensions and compiles its worker.
"""

import json
import sys

import pytest
import test_docs
import test_examples
import torch

from harness.paths import TESTS
from released import momentum, surface

FROZEN = TESTS / "released/frozen"
DEMO = "parameter_server.py"


def program(path, current_texts):
    """One whose text has not changed since is marked slow, because another test of the quick suite runs that text."""
    return pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if path.read_text() in current_texts else [])


def programs_of_the_manual():
    current_texts = {snippet.values[0] for snippet in test_docs.snippets()}
    paths = sorted(FROZEN.glob("manual/*.py"))
    assert paths
    return [program(path, current_texts) for path in paths]


def test_every_public_name_takes_the_calls_that_it_took():
    released, current = json.loads((FROZEN / "names.json").read_text()), surface.public_names()
    assert [name for name in released if name not in current] == []
    assert [name for name in released if not surface.accepts(current[name], released[name])] == []


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, d=2, *, c=1, e=2: None, True),
        (lambda a, b=1: None, False),
        (lambda: None, False),
        (lambda a, b, *, c=1: None, False),
        (lambda a, d=2, b=1, *, c=1: None, False),
        (lambda a, *, b=1, c=1: None, False),
    ],
    ids=["more options", "one gone", "all gone", "one required", "one moved", "one by keyword only"],
)
def test_a_change_that_breaks_a_call_is_noticed(changed, is_compatible):
    before = surface.parameters(lambda a, b=1, *, c=1: None)
    assert surface.accepts(surface.parameters(changed), before) == is_compatible


@pytest.mark.parametrize("path", programs_of_the_manual())
def test_a_program_of_its_manual_runs(cluster, tmp_path, path):
    script = tmp_path / "snippet.py"
    script.write_text(path.read_text())
    worker = cluster.worker()
    worker.start(test_docs.become, script)
    worker.result(timeout=120)


@pytest.mark.parametrize("path", [program(FROZEN / DEMO, {(test_examples.EXAMPLES / DEMO).read_text()})])
def test_its_demo_learns_the_digits(cluster, monkeypatch, path):
    monkeypatch.delenv("FARCALL_SWITCH", raising=False)
    test_examples.check_digits_were_learned(cluster.run(*test_examples.FARCALL_RUN, sys.executable, path))


def test_an_optimizer_goes_on_from_a_state_that_it_saved(cluster):
    weight, _ = cluster.worker().do(lambda: momentum.step(torch.load(FROZEN / "optimizer_state.pt")))
    assert weight == [-0.5, -0.5]
