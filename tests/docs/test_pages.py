"""Links hold, no code block goes unchecked, and the reference is whole."""

import argparse
import inspect
import re
import subprocess

import pytest

import lightning_shards
from lightning_shards import ShardedDataModule, testing
from lightning_shards.cli.arguments import parser as make_parser
from tests.docs.manual import PAGES, ROOT, blocks
from tests.docs.test_programs import GUIDES, SCRIPTS

REFERENCE = "\n".join(page.read_text() for page in PAGES if page.parent.name == "reference")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_code(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", without_code(path), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_pages_that_the_code_names_exist():
    texts = [
        path.read_text() for folder in ("lightning_shards", "benchmarks") for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme]


@each_page
def test_a_block_is_run_or_marked_as_a_fragment(page):
    name = str(page.relative_to(ROOT))
    run = {"python", "yaml", "sh"} if name in GUIDES else {"python"} if name in SCRIPTS else set()
    for label, code in blocks(page):
        if (name, label) == ("README.md", "sh"):  # test_install.py runs pip, and CI runs `make test`.
            subprocess.run(["make", "-n", *re.findall(r"^make (\w+)", code, re.MULTILINE)], cwd=ROOT, check=True)
        else:
            assert label in {*run, "py fragment", "yaml fragment", "sh fragment", "text"}, code


def is_in_reference(word):
    return any(
        re.search(rf"(?<![\w-]){word}\b(?!-)", code) for code in re.findall(r"```.*?```|`[^`]+`", REFERENCE, re.S)
    )


@pytest.mark.parametrize("name", [*lightning_shards.__all__, *testing.__all__])
def test_the_reference_has_each_name_and_argument(name):
    value = getattr(lightning_shards, name, None) or getattr(testing, name)
    words = [name]
    # Users raise the errors and are given the others, so none of those has options.
    if name not in {"BadRecord", "ShardsError", "DataFile", "BatchInfo", "Loader", "Split"}:
        arguments = inspect.signature(value).parameters.values()
        words += [one.name for one in arguments if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    assert [word for word in words if not is_in_reference(word)] == []


def test_the_reference_has_each_hook_and_method():
    ours = [base for base in ShardedDataModule.__mro__ if base.__module__.startswith("lightning_shards")]
    lightnings = {name for base in ShardedDataModule.__mro__ if base not in ours for name in vars(base)}
    names = {name for base in ours for name, value in vars(base).items() if inspect.isfunction(value)} - lightnings
    assert {"plan", "transform"} < names
    assert [name for name in names if not name.startswith("_") and not is_in_reference(name)] == []


def test_the_reference_has_each_command_and_flag():
    def words(parser):
        for action in parser._actions:
            yield from (flag for flag in action.option_strings[:1] if flag != "-h")
            if isinstance(action, argparse._SubParsersAction):
                for name, command in action.choices.items():
                    yield from (name, *words(command))

    assert [word for word in set(words(make_parser())) if not is_in_reference(word)] == []
