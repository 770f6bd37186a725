"""What a type checker sees of the package."""

import sys

from harness.paths import PROGRAMS, ROOT


def test_the_stub_matches_the_native_module(cluster, tmp_path):
    # The stub needs nothing of torch, which takes half a minute to read.
    config = tmp_path / "mypy.ini"
    config.write_text(f"[mypy]\nmypy_path = {ROOT}/python\nfollow_imports = skip\n")
    cluster.run(sys.executable, "-m", "mypy.stubtest", f"--mypy-config-file={config}", "farcall._native", cwd=tmp_path)


def test_calls_futures_and_references_carry_the_functions_return_type(cluster):
    cluster.run(sys.executable, "-m", "mypy", PROGRAMS / "typed_calls.py", cwd=ROOT)
