import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import lightning_shards
from lightning_shards.catalog.registry import FORMATS

ROOT = Path(lightning_shards.__file__).parent
# Imports point down this list. The folders of one row import none of each other.
LAYERS = [
    ["pytorch_lightning"],
    ["cli", "testing", "callbacks"],
    ["api"],
    ["trainer"],
    ["reports"],
    ["stream"],
    ["workers"],
    ["spec"],
    ["reading"],
    ["batching"],
    ["ranks"],
    ["sources"],
    ["catalog"],
    ["formats"],
    ["contract"],
    ["finding"],
    ["storage"],
    ["cache"],
    ["plan"],
    ["base"],
]
DEPTH = {folder: depth for depth, row in enumerate(LAYERS) for folder in row}
MODULES = sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"})


def folder_of(path):
    return path.relative_to(ROOT).with_suffix("").parts[0]


def users_of(is_use):
    return {folder_of(path) for path in MODULES if any(map(is_use, ast.walk(ast.parse(path.read_text()))))}


def importers_of(*name):
    return {folder_of(path) for path in MODULES if any(one[: len(name)] == list(name) for one in imports_of(path))}


def imports_of(path):
    package = ["lightning_shards", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", DEPTH)
def test_imports_point_down(folder):
    assert all(DEPTH[user] < DEPTH[folder] for user in importers_of("lightning_shards", folder) - {folder})


def test_every_module_is_in_a_layer_and_every_public_name_exists():
    assert set(map(folder_of, MODULES)) == DEPTH.keys()
    assert all(getattr(lightning_shards, name).__doc__ for name in lightning_shards.__all__)


def test_lightning_stays_at_the_top_and_the_plan_is_pure():
    assert max(map(DEPTH.get, importers_of("lightning"))) == DEPTH["trainer"]
    used = {name[0] for path in ROOT.glob("plan/**/*.py") for name in imports_of(path)}
    assert used - sys.stdlib_module_names == {"numpy", "lightning_shards"}


def test_only_the_catalog_knows_the_formats():
    assert importers_of("lightning_shards", "formats") == {"formats", "catalog"}
    assert importers_of("lightning_shards", "catalog", "formats") == {"catalog"}
    names = {kind.__name__ for kind in FORMATS.values()}
    assert users_of(lambda node: isinstance(node, ast.Name) and node.id in names) == {"formats", "catalog"}


def test_only_a_source_and_the_contract_look_into_an_index():
    owners = {"contract", "formats", "sources"}
    assert users_of(lambda node: isinstance(node, ast.Attribute) and node.attr == "details") == owners


def test_each_seam_has_one_way_in():
    assert importers_of("lightning_shards", "base", "torch_internals", "pin_memory") == {"stream"}
    assert importers_of("filelock") == importers_of("platformdirs") == {"cache"}


def test_no_folder_has_too_many_files_to_take_in():
    paths = (path for top in (ROOT, ROOT.parent / "tests") for path in top.rglob("[!_]*.py"))
    assert max(Counter(path.parent for path in paths).values()) <= 20


def test_no_private_name_is_imported_from_another_module():
    allowed = {"torch_internals.py", "restoring.py"}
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
