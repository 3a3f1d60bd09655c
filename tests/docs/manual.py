"""The manual's pages and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("benchmarks/**/*.md"))


def blocks(page):
    """Each block's label, such as `python` or `py fragment`, and its code."""
    return re.findall(r"^ *```(.*?)\n(.*?)^ *```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def script(page):
    return "\n\n".join(code for label, code in blocks(page) if label == "python")


def files_and_commands(page):
    """Saves a guide's files in the current folder, and yields each command once the files above it are there."""
    for label, code in blocks(page):
        if label in ("python", "yaml"):
            Path(re.match(r"# (\w+\.\w+)", code)[1]).write_text(code)
        elif label == "sh":
            yield from code.splitlines()
