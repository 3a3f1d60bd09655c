"""The last commit installs from a wheel and from a git URL, and its manual then works outside the checkout.

Nothing is downloaded. A case gets links to those packages of this environment that pip would have installed for it.
"""

import os
import re
import runpy
import shlex
import sys
import tempfile
import tomllib
from functools import cache
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.docs.manual import ROOT, files_and_commands, script
from tests.docs.test_programs import empty_folder, logged, save_stand_in  # noqa: F401 - a fixture
from tests.ranks import on_ranks, run_command, write_records

pytestmark = pytest.mark.long

GUIDES = {"parquet": "forecasting", "images": "images", "zarr": "science"}
ARRAYS = {"hdf5": ".h5", "netcdf": ".nc", "safetensors": ".safetensors"}
STORES = {"s3": "s3", "gcs": "gs", "azure": "az", "hf": "hf"}


@cache
def top_level(name):
    """A distribution's packages and other files. A folder that is no package may be shared, and is entered."""
    files = {Path(file) for file in distribution(name).files if file.parts[0] not in ("..", "__pycache__")}
    packages = {file.parent for file in files if file.name == "__init__.py"}
    return {next((folder for folder in reversed(file.parents) if folder in packages), file) for file in files}


class Installation:
    """A virtual environment that has only this package."""

    def __init__(self, folder, target):
        run_command(sys.executable, "-m", "venv", "--without-pip", folder)
        self.bin, (self.packages,) = folder / "bin", folder.glob("lib/*/site-packages")
        self.allow("setuptools")
        flags = "--no-deps", "--no-index", "--no-build-isolation"
        run_command(sys.executable, "-m", "pip", "--python", self.bin / "python", "install", *flags, target)

    def allow(self, *requirements):
        """Makes these importable, with what they require, and nothing else."""
        waiting, seen = list(map(Requirement, requirements)), set()
        while waiting:
            name = canonicalize_name((requirement := waiting.pop()).name)
            is_ours = name == "lightning-shards"
            found = next(distributions(name=name, path=[str(self.packages)])) if is_ours else distribution(name)
            assert requirement.specifier.contains(found.version, prereleases=True), requirement
            assert not is_ours or requirement.extras <= set(found.metadata.get_all("Provides-Extra"))
            for extra in {"", *requirement.extras}:
                if (name, extra) not in seen:
                    seen.add((name, extra))
                    needs = map(Requirement, found.requires or ())
                    waiting += [one for one in needs if not one.marker or one.marker.evaluate({"extra": extra})]
        links = Path(tempfile.mkdtemp(dir=self.bin.parent))
        for name in {name for name, _ in seen} - {"lightning-shards"}:
            home = distribution(name).locate_file("")
            for path in top_level(name):
                (links / path).parent.mkdir(parents=True, exist_ok=True)
                if not (links / path).is_symlink():
                    (links / path).symlink_to(home / path)
        (self.packages / "allowed.pth").write_text(str(links))

    def run(self, line):
        program, *arguments = shlex.split(line)
        return run_command("env", "-u", "PYTHONPATH", self.bin / program, *arguments)

    def files(self):
        paths = (path for path in self.packages.glob("lightning_shards/**/*.*") if path.suffix != ".pyc")
        return {path.relative_to(self.packages): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run_command("git", "clone", ROOT, clone := folder / "clone")
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", folder
    run_command(sys.executable, "-m", "pip", "wheel", *flags, clone)
    targets = {"wheel": next(folder.glob("*.whl")), "git": f"git+{clone.as_uri()}"}
    return {kind: Installation(folder / kind, target) for kind, target in targets.items()}


@pytest.fixture
def wheel(installed):
    """The longer cases run only here, since both ways install the same files."""
    return installed["wheel"]


def test_both_ways_install_the_same_files(installed):
    files = installed["wheel"].files()
    assert files == installed["git"].files()
    assert set(map(str, files)) == set(run_command("git", "-C", ROOT, "ls-files", "lightning_shards").split())


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_readme_runs_with_no_extra(installed, kind):
    (here := installed[kind]).allow("lightning-shards")
    Path("look.py").write_text(
        "from importlib.util import find_spec\n"
        "print(find_spec('lightning_shards').origin, any(map(find_spec, ['pyarrow', 'PIL', 'pandas', 'pytest'])))"
    )
    assert here.run("python look.py").split() == [str(here.packages / "lightning_shards/__init__.py"), "False"]
    runpy.run_path(str(ROOT / "examples/make_data.py"), run_name="__main__")
    Path("train.py").write_text(script("README.md").replace("max_epochs=100", "max_epochs=2"))
    assert "sync_dist" not in here.run("python train.py")
    assert logged("val_loss")[0] < 0.9  # Guessing gives 1.1.
    assert "1,000" in here.run("lightning-shards plan sample_data/topics-train.csv")


def test_getting_started_runs_with_no_extra(installed):
    (here := installed["git"]).allow("lightning-shards")
    Path("start.py").write_text(script("docs/getting-started.md"))
    assert "900 records in all, 900 different" in here.run("python start.py")


@pytest.mark.parametrize("job", [*GUIDES.values(), "tables", "audio-video", "pretraining"])
def test_a_guide_runs_with_only_what_it_says_to_install(wheel, job):
    page = f"docs/guides/{job}.md"
    wanted = shlex.split(" ".join(re.findall(r"`pip install ([^`]+)`", (ROOT / page).read_text())))
    assert {f".[{extra}]" for extra, guide in GUIDES.items() if guide == job} <= set(wanted)
    wheel.allow("lightning-shards", *(re.sub(r"^\.", "lightning-shards", name) for name in wanted))
    if job == "pretraining":
        save_stand_in("openai-community/gpt2")
    for line in files_and_commands(page):
        wheel.run(line)
    assert list(Path().glob("lightning_logs/*/checkpoints/epoch=*.ckpt"))


@pytest.mark.parametrize(("extra", "suffix"), ARRAYS.items())
def test_the_science_guide_runs_on_another_format(wheel, extra, suffix):
    folder = os.getcwd()
    list(files_and_commands("docs/guides/science.md"))

    def make_data():
        import h5py
        from safetensors.numpy import save_file

        os.chdir(folder)
        made = runpy.run_path("make_data.py")["data"]
        arrays = {name: made[name].to_numpy() for name in made.data_vars}
        for path in (store.with_suffix(suffix) for store in list(Path("weather").iterdir())):
            if extra == "netcdf":
                made.to_netcdf(path)
            elif extra == "safetensors":
                save_file(arrays, path)
            else:
                with h5py.File(path, "w") as file:
                    file.update(arrays)

    on_ranks(1, make_data)
    Path("train.py").write_text(Path("train.py").read_text().replace(".zarr", suffix).replace("devices=2", "devices=1"))
    wheel.allow(f"lightning-shards[{extra}]")
    wheel.run("python train.py")
    assert logged("val_loss")[0] < 0.01


@pytest.mark.parametrize(("extra", "store"), STORES.items(), indirect=["store"])
def test_the_cluster_guide_reads_a_store(wheel, extra, store):
    list(files_and_commands("docs/guides/clusters.md"))
    runpy.run_path("make_data.py")
    for path in Path("points").iterdir():
        store.put(str(path), path.read_bytes())
    # The options lead to the stand-in on loopback.
    source = f"JsonLines(sys.argv[1], storage_options={store.options!r})"
    job = Path("job.py").read_text()
    assert job.count("sys.argv[1]") == 1
    Path("job.py").write_text("from lightning_shards import JsonLines\n" + job.replace("sys.argv[1]", source))
    wheel.allow(f"lightning-shards[{extra}]")
    slope, offset = re.search(r"y = (\S+) x \+ (\S+)", wheel.run(f"python job.py {store.url}/points/ 200")).groups()
    assert (float(slope), float(offset)) == pytest.approx((3, 1), abs=0.05)


def test_the_plot_extra(wheel):
    wheel.allow("lightning-shards[plot]")
    wheel.run(f"lightning-shards plan {write_records(Path('a.jsonl'), 100)} --ranks 2 --plot plan.png")
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_torchdata_extra(wheel):
    write_records(Path("a.jsonl"), 100)
    Path("count.py").write_text(
        "from torchdata import nodes\n"
        "from lightning_shards import ShardedDataModule\n"
        "node = nodes.IterableWrapper(ShardedDataModule('a.jsonl').loader('train'))\n"
        "print(sum(len(batch['id']) for batch in nodes.Loader(nodes.Prefetcher(node, 4))), 'records')"
    )
    wheel.allow("lightning-shards[torchdata]")
    assert "100 records" in wheel.run("python count.py")


def test_every_extra_has_a_case():
    """But for images-cuda, whose decoder needs a build of torch for CUDA."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras) == {*GUIDES, *ARRAYS, *STORES, "plot", "torchdata", "images-cuda"}
