"""The package installs from a wheel and from a git URL, and then works outside the checkout."""

import sys
import sysconfig
from pathlib import Path

import pytest

from tests.docs.manual import ROOT, script
from tests.ranks import run_command


@pytest.mark.long
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_package_runs_getting_started(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    run_command("git", "clone", ROOT, "clone")
    target = f"git+{(tmp_path / 'clone').as_uri()}"
    if kind == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone")
        (target,) = Path().glob("*.whl")
    run_command(sys.executable, "-m", "venv", "venv")
    run_command("venv/bin/pip", "install", "--no-deps", target)
    # The dependencies come from this environment. A folder in a .pth file does not bring its editable install along.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    Path("start.py").write_text(script("docs/getting-started.md") + "import lightning_shards as s; print(s.__file__)")
    output = run_command("venv/bin/python", "start.py")
    assert "900 records in all, 900 different" in output and str(packages) in output
    assert "reviews" in run_command("venv/bin/lightning-shards", "plan", "reviews")
