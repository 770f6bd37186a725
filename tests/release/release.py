"""Builds each kind of release and installs it outside the checkout. Run it with `make test-release`.

OLDEST_TORCH names an interpreter whose environment has requirements-oldest-torch.txt.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
CASES = ["failures", "functions", "gradients", "lifecycle", "references", "scheduling", "tensors", "two_hosts"]
# These lean on private parts of torch.
CASES += ["carrying", "data_parallel", "futures", "plain_values", "training", "by_value", "torch_names"]
CASES += ["snapshots", "load"]


def run(*command, cwd=None, status=0):
    outcome = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert outcome.returncode == status, outcome.stdout
    return outcome.stdout


@pytest.fixture(scope="module", autouse=True)
def clean_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("FARCALL_SWITCH", "PYTHONPATH", "VIRTUAL_ENV"):
            patch.delenv(name, raising=False)
        # All the builds share it, so the dependencies are compiled once.
        patch.setenv("CARGO_TARGET_DIR", os.environ.get("CARGO_TARGET_DIR", str(CHECKOUT / "target" / "packages")))
        # By default an sdist dates its files long ago, and cargo would take an earlier build for theirs.
        patch.setenv("SOURCE_DATE_EPOCH", str(int(time.time())))
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository whose one commit holds the working tree, with no build's output."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--message=Snapshot", cwd=folder)
    return folder


def build(source, folder, *arguments):
    run(Path(sys.executable).with_name("maturin"), *arguments, "--out", folder, cwd=source)
    [artifact] = folder.iterdir()
    return artifact


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return build(source, tmp_path_factory.mktemp("wheel"), "build", "--release", "--locked")


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    return build(source, tmp_path_factory.mktemp("sdist"), "sdist")


@pytest.fixture(scope="module")
def git_url(source):
    return f"git+{source.as_uri()}"


def site_packages(python):
    return Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())


def install(artifact, folder, base=sys.executable, *, torch=True):
    """The bin folder of a new environment that has `artifact`, and with `torch` the packages of `base` behind it."""
    run(base, "-m", "venv", folder)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", artifact)
    if torch:
        # The .pth files of a folder that is added in this way do not run, so a farcall installed there stays unseen.
        (site_packages(python) / "base.pth").write_text(f"{site_packages(base)}\n")
    assert run(python, "-c", "import farcall; print(farcall.__file__)").startswith(str(folder))
    return python.parent


def test_without_torch_the_package_loads_and_what_needs_torch_says_so(wheel, tmp_path):
    programs = install(wheel, tmp_path, torch=False)
    assert "status" in run(programs / "farcall", "--help")
    run(programs / "farcall", "run", "python", "-c", "import farcall._native")
    assert "pip install torch" in run(programs / "python", "-c", "from farcall import rpc", status=1)
    assert "No module named 'torch'" in run(programs / "python", "-c", "import farcall.rpc", status=1)
    assert "pip install torch" in run(programs / "farcall", "status", (tmp_path / "store").as_uri(), status=3)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git_url"])
def test_an_installed_release_runs_the_demo(request, source, tmp_path, cluster, kind):
    programs = install(request.getfixturevalue(kind), tmp_path / "venv")
    demo = shutil.copy(source / "examples" / "parameter_server.py", tmp_path)
    output = cluster.run(programs / "farcall", "run", "python", demo, cwd=tmp_path, timeout=600)
    assert "held-out digits" in output
    assert "deprecated" not in output  # as torch's own RPC would say


@pytest.mark.parametrize("pair", ["Python 3.11, torch 2.16", "Python 3.13, torch 2.8"])
def test_one_wheel_passes_the_cases(source, wheel, tmp_path, pair):
    base = sys.executable if "2.16" in pair else os.environ["OLDEST_TORCH"]
    python = install(wheel, tmp_path, base) / "python"
    found = run(
        python, "-c", "import sys, torch; print('Python %d.%d,' % sys.version_info[:2], 'torch', torch.__version__)"
    )
    assert f"{pair}." in found
    print(
        run(python, "-m", "pytest", "-q", *(next(source.glob(f"tests/*/test_{name}.py")) for name in CASES), cwd=source)
    )
