import re
import runpy
import shlex
import shutil
from pathlib import Path

import httpx
import pytest
import typer
from served import serving
from support import ROOT, call_main, example

from fedcausal_app.cli import app
from fedcausal_app.cli.catalogue import TOPICS
from fedcausal_app.experiment import reports
from fedcausal_app.planning.presets import resolve
from fedcausal_app.settings.files import shipped

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = shlex.split("--backbone mlp --image-size 8 --rounds 1 --engine inline --set report=false")
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.fixture(autouse=True)
def _without_drawing(monkeypatch):
    monkeypatch.setattr(reports, "write_page", lambda page, path: path.touch())  # it is slow


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, capsys):
    Path("example.py").write_text(code)
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out


def test_the_settings_page_matches_the_schema():
    rows = re.findall(
        r"^\| `(.*?)` \| `?(.*?)`? \| (.*) \|$", (ROOT / "docs/settings.md").read_text(), re.M
    )
    assert [list(row) for row in rows] == TOPICS["settings"](), "Run: python docs/generate.py"


def test_links_lead_somewhere():
    links = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", " "), re.DOTALL)
    lines = (shlex.split(line, comments=True) for block in blocks for line in block.splitlines())
    return [line[1:] for line in lines if line[:1] == ["fedcausal"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_real_flags_and_settings(page):
    Path("smooth.py").write_text(example("extending.md"))
    for words in commands_of(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context("fedcausal", words).params
        if command.name in ("run", "compare"):
            keys = "method", "data", "preset", "backbone", "rounds"
            pairs = [pair for pair in given["pairs"] or () if not pair.startswith("smooth.")]
            assert resolve({key: given.get(key) for key in keys} | {"set": pairs}).out
            assert given.get("recipe") in (None, *shipped("recipe"))


def test_the_tutorial_ends_with_a_served_calibrated_model(domains, succeed):
    """On tiny images and a tiny network."""
    shutil.copytree(domains, "cells")
    Path("cells/blue").rename("cells/north")
    for folder in ("north-labelled", "north-test", "incoming"):
        shutil.copytree(domains / "blue", folder)
    *steps, last = commands_of(ROOT / "docs/tutorial.md")
    for words in steps:
        small = {"run": SMALL, "inspect": ["--set", "backbone=mlp"]}
        succeed(*words, *small.get(words[0], []))
    with serving(*last, "--port", "0") as address:
        image = (domains / "blue/two/00.png").read_bytes()
        answer = httpx.post(f"http://{address}/predict", content=image, trust_env=False).json()
    assert answer["label"] in answer["set"]


@pytest.mark.parametrize("name", ["README.md", "docs/privacy.md", "docs/report.md"])
def test_commands_run(name, domains, trained, capsys, monkeypatch):
    """On tiny images and a tiny network."""
    shutil.copytree(domains, "images")
    held_out = "hospital-c" if name == "README.md" else "east"
    Path("images/blue").rename(f"images/{held_out}")
    for folder in ("new-images", "my-images"):
        shutil.copytree(domains / "blue", folder)
    for folder in ("RUN", "OTHER_RUN", "MODEL"):
        shutil.copytree(trained, folder)
    commands = commands_of(ROOT / name)
    assert commands
    for words in commands:
        Path("RUN/report.html").unlink(missing_ok=True)
        extra = SMALL if words[0] in ("run", "compare") else []
        status, _, errors = call_main(capsys, monkeypatch, *words, *extra)
        assert status == 0, errors
