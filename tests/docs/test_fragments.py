"""Code that is no whole program still uses only what exists. test_programs.py also runs guides' fragments on data."""

import ast
import builtins
import inspect
import re
import shlex
import subprocess
from contextlib import suppress

import pytest
import yaml
from jsonargparse import ArgumentParser

import lightning_shards
from lightning_shards import Loader, ShardedDataModule, ShardedDataset, Split
from lightning_shards.cli.arguments import parser as make_parser
from tests.docs.manual import PAGES, ROOT, blocks

OURS = {name: getattr(lightning_shards, name) for name in lightning_shards.__all__}
# Making one of these opens nothing.
LAZY = {name: kind for name, kind in OURS.items() if inspect.isclass(kind) and kind is not ShardedDataset}
# What the manual means by these variables.
VARIABLES = {"data": ShardedDataModule, "loader": Loader, "split": Split}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def keywords_of(thing):
    """With those that `**options` hands on to a base class."""
    names = set()
    for function in [kind.__init__ for kind in thing.__mro__] if inspect.isclass(thing) else [thing]:
        parameters = inspect.signature(function).parameters.values()
        names |= {one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        if not any(one.kind is one.VAR_KEYWORD for one in parameters):
            break
    return names


def has(kind, name):
    """Also if only instances have it."""
    source = "".join(inspect.getsource(base) for base in kind.__mro__ if base.__module__.startswith("lightning_shards"))
    return hasattr(kind, name) or re.search(rf"self\.{name}\b|^    {name}: ", source, re.MULTILINE)


def is_spelled_out(call):
    """Whether it has only literals and our classes in it, and all that they need."""
    nodes = list(ast.walk(call))
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    if not names <= LAZY.keys() or any(isinstance(node, ast.Constant) and node.value is ... for node in nodes):
        return False
    try:
        for node in (node for node in nodes if isinstance(node, ast.Call)):
            inspect.signature(LAZY[node.func.id]).bind(*node.args, **{one.arg: one for one in node.keywords})
    except TypeError:
        return False
    return True


def check_call(call, known):
    match call.func:
        case ast.Name(name) if name in known:
            callee, first = known[name], []
        case ast.Attribute(ast.Name(owner), name) if owner in VARIABLES and hasattr(VARIABLES[owner], name):
            callee, first = getattr(VARIABLES[owner], name), [owner]
        case _:
            return
    assert {one.arg for one in call.keywords} - {None} <= keywords_of(callee), ast.unparse(call)
    if not (inspect.isclass(callee) and issubclass(callee, Exception)):
        given = [one for one in call.args if getattr(one, "value", None) is not ...]
        inspect.signature(callee).bind_partial(*first, *given)


def check_class(node, base):
    for method in (one for one in node.body if isinstance(one, ast.FunctionDef) and one.name != "__init__"):
        assert hasattr(base, method.name), f"{method.name} overrides nothing"
        inspect.signature(getattr(base, method.name)).bind(*method.args.args)


def check_python(code, defined=""):
    """`defined` is the text in which a class may have been defined or imported."""
    tree, known = ast.parse(code), dict(OURS)
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module) if module.startswith("lightning_shards"):
                exec(ast.unparse(node), {})
            case ast.ClassDef(name, [ast.Name(base)]) if base in known:
                check_class(node, known[base])
                if not any(getattr(one, "name", None) == "__init__" for one in node.body):
                    known[name] = known[base]
            case ast.Attribute(ast.Name(owner), name) if owner in VARIABLES:
                assert has(VARIABLES[owner], name), f"there is no {owner}.{name}"
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        check_call(call, known)
        name = getattr(call.func, "id", "")
        if name in LAZY and is_spelled_out(call):
            eval(ast.unparse(call), dict(LAZY))
        elif name[:1].isupper() and name not in known and not hasattr(builtins, name):
            assert re.search(rf"(class|import)\b.* {name}\b", f"{defined}\n{code}"), f"there is no {name}"


def check_yaml(code):
    def check(value):
        if isinstance(value, dict) and value.get("class_path", "").startswith("lightning_shards."):
            kind = getattr(lightning_shards, value["class_path"].removeprefix("lightning_shards."))
            assert value.get("init_args", {}).keys() <= keywords_of(kind), value
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            check(inner)

    config = yaml.safe_load(code)
    assert isinstance(config, dict)
    check(config)
    # LightningCLI's parser would import a function or a class of the user's.
    if "data" in config and not re.search(r"\b(function|factory|dataset): |class_path: (?!lightning_shards)", code):
        parser = ArgumentParser(exit_on_error=False)
        parser.add_class_arguments(ShardedDataModule, "data")
        parser.instantiate(parser.parse_object({"data": config["data"]}))


def check_shell(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for line in re.findall(r"^lightning-shards (.*)", code, re.MULTILINE):
        make_parser().parse_args(shlex.split(line, comments=True))
    assert not [path for path in re.findall(r"(?:examples|benchmarks)/[\w/]+\.\w+", code) if not (ROOT / path).exists()]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# A page may use a class that another has defined, and these of torch and the standard library.
DEFINED = "import DataLoader, Path\n" + "\n".join(code for page in PAGES for _, code in blocks(page))
CHECKS = {
    "py fragment": lambda code: check_python(code, DEFINED),
    "yaml fragment": check_yaml,
    "sh fragment": check_shell,
}


@each_page
def test_fragments(page):
    for label, code in blocks(page):
        if label in CHECKS:
            CHECKS[label](code)


@each_page
def test_calls_in_the_prose(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for code in re.findall(r"`([^`]+)`", prose):
        with suppress(SyntaxError):
            for call in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)):
                check_call(call, OURS)


@pytest.mark.parametrize(
    ("kind", "code", "message"),
    [
        ("py", "Parqet(path)", "there is no Parqet"),
        ("py", "Parquet(path, column=names)", "column=names"),
        ("py", "Holdout(1.5)", "share"),
        ("py", "data.plan('train', ranks=2)", "ranks=2"),
        ("py", "split.generator", "there is no split.generator"),
        ("py", "from lightning_shards.cli import mane", "mane"),
        ("py", "class A(ShardedDataModule):\n    def map(self, record, split): ...", "overrides nothing"),
        ("py", "class A(ShardedDataModule):\n    def keep(self, record): ...", "split"),
        ("yaml", "data: {workers: 2}", "workers"),
        ("yaml", "train: {class_path: lightning_shards.Csv, init_args: {path: a.csv}}", "path"),
        ("sh", "lightning-shards plan data --gpus 2", "2"),
    ],
)
def test_a_stale_fragment_is_noticed(kind, code, message):
    with pytest.raises((Exception, SystemExit), match=message):
        CHECKS[f"{kind} fragment"](code)
