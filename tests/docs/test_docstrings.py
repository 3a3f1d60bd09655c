"""Every public name says what it is for, names its arguments, and has an example that runs."""

import ast
import doctest
import inspect
import sys
import textwrap
from itertools import pairwise

import docstring_parser
import pytest
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

import lightning_shards as shards
import lightning_shards.pytorch_lightning
import lightning_shards.testing
from lightning_shards.reading.hooks import Split
from lightning_shards.reports.data_stats import DataStats
from lightning_shards.reports.locations import Location
from lightning_shards.reports.summary import Summary
from lightning_shards.stream.loader import BatchInfo, Loader

HOOKS = "keep", "fit_data", "transform_batch", "transform", "sample_length", "collate", "transform_on_device"
METHODS = "batch_info", "plan", "stats", "locate", "loader"
# Users call or override these.
PUBLIC = {
    f"{module.__name__}.{name}".removeprefix("lightning_shards."): getattr(module, name)
    for module in (shards, shards.pytorch_lightning, shards.testing)
    for name in module.__all__
} | {f"ShardedDataModule.{name}": getattr(shards.ShardedDataModule, name) for name in (*HOOKS, *METHODS)}
# Users are handed these, and never construct them.
RESULTS = {kind.__name__: kind for kind in (BatchInfo, DataStats, Loader, Location, Split, Summary)}
# The other classes only implement the methods of these, or Lightning's.
WITH_METHODS = "DataFile", "FileSource", "Files", "ShardedDataset", "Shared", "Source", "Weighted", "Wrapper"
CLASSES = {name: PUBLIC[name] for name in WITH_METHODS} | RESULTS
MEMBERS = {
    f"{owner}.{name}": getattr(kind, name)
    for owner, kind in CLASSES.items()
    for name, value in vars(kind).items()
    if not name.startswith("_") and (inspect.isfunction(value) or isinstance(value, property))
}
DOCUMENTED = PUBLIC | RESULTS | MEMBERS | {"pytorch_lightning": shards.pytorch_lightning}


def arguments_of(thing):
    if inspect.isclass(thing) and issubclass(thing, tuple):
        return set(thing._fields)
    function = thing.__init__ if inspect.isclass(thing) else thing
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return {"**" * (one.kind is one.VAR_KEYWORD) + one.name for one in parameters} - {"self"}


def described_by(thing):
    """As LightningCLI's parser reads the docstring."""
    return {one.arg_name for one in docstring_parser.parse(thing.__doc__).params if one.description}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_summary_and_an_example(name):
    summary, blank, *_ = inspect.cleandoc(PUBLIC[name].__doc__).splitlines()
    assert summary.endswith(".") and not blank
    assert doctest.DocTestParser().get_examples(PUBLIC[name].__doc__.partition("Example:\n")[2])


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in PUBLIC if name not in RESULTS),
        *(name for name, member in MEMBERS.items() if "Args:" in (member.__doc__ or "")),
    ],
)
def test_args_has_every_argument_and_no_other(name):
    thing = DOCUMENTED[name]
    described, arguments = described_by(thing), arguments_of(thing)
    assert described <= arguments
    if "See `FileSource`" in " ".join(thing.__doc__.split()):
        described |= described_by(shards.FileSource)
    assert arguments <= described


@pytest.mark.parametrize("name", MEMBERS)
def test_a_public_method_has_a_docstring(name):
    assert inspect.getdoc(MEMBERS[name])


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_and_each_of_its_fields_have_a_docstring(name):
    (kind,) = ast.parse(textwrap.dedent(inspect.getsource(RESULTS[name]))).body
    assert ast.get_docstring(kind)
    for field, following in pairwise([*kind.body, None]):
        if isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_"):
            assert isinstance(following, ast.Expr), f"{field.target.id} has no docstring"


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")
@pytest.mark.parametrize("name", [name for name, thing in DOCUMENTED.items() if ">>>" in (thing.__doc__ or "")])
def test_the_example_runs(name, tmp_path, monkeypatch):
    """After the imports that the package's docstring lists, and no others."""
    monkeypatch.chdir(tmp_path)
    imports, example = shards.__doc__, DOCUMENTED[name].__doc__
    if name.startswith("pytorch_lightning."):
        imports += ">>> from lightning_shards.pytorch_lightning import *\n"
        imports, example = (text.replace("lightning.pytorch", "pytorch_lightning") for text in (imports, example))
    test = doctest.DocTestParser().get_doctest(f"{imports}\n{example}", {"__name__": "__main__"}, name, None, None)
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert not result.failed, "".join(report)


@pytest.mark.parametrize(
    ("flag", "classes"),
    [("--help", ["ShardedDataModule"]), ("--data.train.help=lightning_shards.Csv", ["FileSource", "Csv"])],
)
def test_lightning_cli_shows_each_description_whole(flag, classes, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit) as stop:
        LightningCLI(LightningModule, shards.ShardedDataModule, args=[flag], run=False)
    shown = " ".join(capsys.readouterr().out.split())
    texts = {
        one.arg_name: one.description for name in classes for one in docstring_parser.parse(PUBLIC[name].__doc__).params
    }
    texts.pop("**options", None)
    assert not stop.value.code and ">>>" not in shown
    assert not [name for name, text in texts.items() if " ".join(text.split()) not in shown]
