import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import lightning_shards

ROOT = Path(lightning_shards.__file__).parent
# Imports point down this list. Formats build on the contract, and the other sources build on formats.
LAYERS = [
    "cli",
    "pytorch_lightning",
    "testing",
    "callbacks",
    "datamodule",
    "dataset",
    "default_hooks",
    "splits",
    "trainer",
    "loading",
    "batching",
    "sources",
    "formats",
    "sources.contract",
    "arguments",
    "finding",
    "storage",
    "cache",
    "plan",
    "generators",
    "torch_internals",
    "checks",
    "errors",
]
MODULES = sorted(ROOT.rglob("*.py"))


def layer_of(parts):
    """Of a path or an import, below the package."""
    return next((name for name in (".".join(parts[:2]), parts[0]) if name in LAYERS), parts[0])


def layer_of_file(path):
    return layer_of(path.relative_to(ROOT).with_suffix("").parts)


def imports_of(path):
    package = ["lightning_shards", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [path for path in MODULES if layer_of_file(path) == layer]
    names = [name for path in paths for name in imports_of(path)]
    used = {layer_of(name[1:]) for name in names if name[0] == "lightning_shards" and name[1:]}
    assert paths and used <= set(LAYERS[LAYERS.index(layer) :])
    outside = {name[0] for name in names} - {"lightning_shards"} - sys.stdlib_module_names
    assert "lightning" not in outside or LAYERS.index(layer) <= LAYERS.index("trainer")
    assert layer != "cache" or used <= {"cache", "checks", "errors"}
    assert layer != "plan" or outside == {"numpy"}


def test_every_module_is_in_a_layer_and_every_public_name_exists():
    assert set(map(layer_of_file, MODULES)) == {*LAYERS, "__init__"}
    assert all(getattr(lightning_shards, name).__doc__ for name in lightning_shards.__all__)


def test_no_private_name_is_imported_from_another_module():
    allowed = {"torch_internals.py", "loops.py"}
    private = [
        (path.name, name[-1])
        for path in MODULES
        for name in imports_of(path)
        if name[-1].startswith("_") and path.name not in allowed
    ]
    assert not private


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_text()) for path in MODULES if path.name != "pytorch_lightning.py"]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


def test_sources_need_no_torch():
    code = "import sys; from lightning_shards import JsonLines, Mix, Parquet; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
