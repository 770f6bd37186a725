"""The package's folders import downwards only, and torch's private names lie in one of them."""

import ast
import graphlib
import re

import pytest

from harness.paths import ROOT

PACKAGE = ROOT / "python" / "farcall"
# From the bottom up, as docs/architecture.md has them. Those of one layer do not import each other.
LAYERS = [
    ["_native"],
    ["_torch"],
    ["_base"],
    ["_joining", "serialization", "channels", "autograd"],
    ["_calling", "_serving"],
    ["_hooks"],
    ["rpc"],
    ["optim", "nn", "weights"],
    ["compat"],
    ["cli"],
    ["__init__", "__main__"],
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
}
# Those of the standard library and of cloudpickle.
OTHERS_PRIVATE_NAMES = {
    *(
        "_SubParsersAction",
        "_current_frames",
        "_exit",
        "_exit_function",
        "_get_running_loop",
        "_getframe",
        "_make",
        "_replace",
        "_set_running_loop",
    ),
    "_dynamic_function_reduce",
}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_files(tree):
    """The package's modules that `tree` imports, at any place in it."""
    for name in imported_names(tree):
        if name.startswith("farcall."):
            path = name.removeprefix("farcall.")
            outer = path.rpartition(".")[0]
            candidates = [path, f"{path}.__init__", outer, f"{outer}.__init__", "__init__"]
            yield next(file for file in candidates if file in TREES or file == "_native")


def test_folders_import_downwards_only():
    upwards = []
    for file, tree in TREES.items():
        for imported in imported_files(tree):
            part, other = file.partition(".")[0], imported.partition(".")[0]
            if part != other and HEIGHT[other] >= HEIGHT[part]:
                upwards.append(f"{file} imports {imported}")
    assert upwards == []


def test_no_files_import_each_other_in_a_circle():
    graph = {file: set(imported_files(tree)) for file, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES) + 1


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names():
    for file, tree in TREES.items():
        yield from file.split(".")
        for node in ast.walk(tree) if not file.startswith("_torch") else ():
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield getattr(node, "id", None) or getattr(node, "attr", None)


@pytest.fixture(scope="module")
def known_names():
    return {*own_names(), *OTHERS_PRIVATE_NAMES}


def test_torchs_private_names_lie_in_one_folder(known_names):
    strays = []
    for file, tree in TREES.items():
        if file.startswith("_torch"):
            continue
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        paths = list(imported_names(tree))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                paths.append(ast.unparse(node))
                if is_private(node.attr) and node.attr not in known_names:
                    strays.append(f"{file}: {ast.unparse(node)}")
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                paths.append(node.value)
        strays += [f"{file}: {path}" for path in paths if re.match(r"torch(\.\w+)*\._(?!\w+__)", path)]
    assert strays == []
