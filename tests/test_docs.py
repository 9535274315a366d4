import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

from fedcausal_app.cli.catalogue import TOPICS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code):
    Path("example.py").write_text(code)
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    complaints = [line for line in done.stderr.splitlines() if "INFO" not in line]  # Flower's log
    assert (done.returncode, complaints) == (0, [])
    assert done.stdout


def test_the_settings_page_matches_the_schema():
    rows = re.findall(
        r"^\| `(.*?)` \| `?(.*?)`? \| (.*) \|$", (ROOT / "docs/settings.md").read_text(), re.M
    )
    assert [list(row) for row in rows] == TOPICS["settings"]()


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
