"""The manual's commands and programs do what it says, and its links lead somewhere.

The examples run as written, except that the cells are digits, every pretrained encoder is a tiny
CLIP, and the engine is `inline`. Each page starts from the files that the tutorial leaves.
"""

import io
import re
import runpy
import shlex
import shutil
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import httpx
import pytest
import typer
from served import serving
from support import ROOT, put_in_hub_cache

import fedcausal_app
from fedcausal_app.cli import app, main
from fedcausal_app.cli.catalogue import TOPICS
from fedcausal_app.common.data_urls import picture_url
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings.files import shipped

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CELLS = {"lymphocyte": "one", "monocyte": "two", "neutrophil": "zero"}
LABS = {"blue": "north", "grey": "west", "yellow": "east"}

# Why a command is only checked against the real flags and settings here.
DEPLOYED = "it needs a live federation, which tests/deployment/ has"
REAL_DATA = "it needs real data and encoders, and takes hours"
SERVED = "a test below runs it in a process of its own"
LABELLED = "a person answers its page, so it runs in a process of its own"

COUNTS = "east north west one 20 20 20 two 20 20 20 zero 20 20 20"
GOOD = r"([789]\d|100)(\.\d)?\b%?"  # a score of 70% or more
# For each page, each of its examples in order: some of its text, and a pattern of its output.
EXPECTED = {
    "README": [
        ("inspect", COUNTS),
        ("run", rf"2 sites, 96 training images.* test north {GOOD}"),
        ("predict", "60 rows"),
    ],
    "tutorial": [
        ("inspect", rf"{COUNTS}.* cells\.html"),
        ("run", rf"tune=head.* interventions=\w.* test north {GOOD}.* Next: fedcausal predict"),
        ("evaluate", rf"north-test {GOOD}.* Sensitivity.* two {GOOD}.* Wrote north-errors"),
        ("--shares", "on 60 unlabelled images.* as the given shares say"),
        ("label", LABELLED),
        ("calibrate", r"30 labelled and 30 unlabelled images.* went from \d+% to \d+%"),
        ("evaluate", rf"north-test {GOOD}"),
        ("predict", "60 rows"),
        ("monitor", "60 images show no drift"),
        ("serve", SERVED),
        ("update", rf"3 sites, 144 training images.* source validation {GOOD}"),
    ],
    "data": [
        ("inspect cells ", COUNTS),
        ("inspect cells.csv", '"north": 60.* "site": "lab", "group": "donor"'),
        ("load_digits", rf"'east': 200, 'north': 100, 'west': 200.* test north {GOOD}"),
        ("cache", r"images [\d.]+ .B.* features [\d.]+ .B"),
        ("--trim", r"Removed 0 bytes.* images [\d.]+ .B"),
    ],
    "training": [
        ("--dry-run", r"10 rounds.* tune=head: 96 training images.* interventions=\w(?!.* kept)"),
        ("tune=lora", rf"with LoRA.* 4 rounds of 4 steps.* batches of 16.* test north {GOOD}"),
        ("zero-shot", r"'a micrograph of one\.'.* test north \d"),
        ("preserve", r"interventions=(?!\S*(stain|mirror|rotation))\S*blur"),
        ("zoom:0.5", r"3 sites(?!.* interventions=mirror)"),
        ("resume", rf"after round 4 .* of 6 .* test north {GOOD}"),
        ("--remove", rf"still hold the data of west.* 1 site, 48 .* test north {GOOD}"),
        ("start-from", rf"fedprox .* 3 sites.* source validation {GOOD}"),
        ("--baseline", r"runs/cells/report\.html"),
        ("--images", r"site-report\.html"),
    ],
    "models": [
        ("predict", r"unfamiliar,label_2,confidence_2 incoming/.* one\.png,two,0\.\d+,,"),
        ("evaluate", r'"accuracy": (0\.[789]|1).* "count": 60.* "sensitivity_interval".* "ppv"'),
        ("--by", rf"By scanner.* new {GOOD}.* old {GOOD}.* Wrote errors\.html"),
        ("label", SERVED),
        ("--shares", "on 60 unlabelled images"),
        ("calibrate", "95% confidence.* at least 80%.* 14 held-out positives"),
        ("monitor", r'"drift": false, "distance": 0\.0.* "p_value"'),
        ("model.predict", r"^two False \[\('two', 0\.\d+\), .*\] \[0\.\d+, [\d.]+\]$"),
        ("export", r"Wrote model\.onnx"),
        ("onnxruntime", "^two$"),
        ("--format hub", "Wrote shared"),
        ("serve", SERVED),
    ],
    "tasks": [
        ("finding=all", rf"The findings are effusion, mass.* test north .*{GOOD}"),
        ("predict", r"path,label,.*effusion,mass.* incoming/0\.png,"),
        ("layout=", rf"36 cases, of 5 each.* test north {GOOD}"),
        ("--heat-maps", r"decisive,attention.* biopsies/north/one/n0,one,.*,5,\d\.png\|"),
    ],
    "compare": [
        ("local,pooled", rf"fedcausal {GOOD} local {GOOD} pooled {GOOD}.* Against pooled.* gain"),
        ("list recipes", "caufed-clip-table-8 .* feduni-table-6 .* results-privacy "),
        ("feduni-table-3", "MNIST is not in .* 20 of 20 runs"),
        ("ablation.yaml", r"feduni-pacs-cartoon\+photo-seed2.* 24 of 24 runs"),
    ],
    "deployment": [
        ("deploy init", r"On fl\.example\.org.* port 8443"),
        ("deploy server", DEPLOYED),
        ("doctor", DEPLOYED),
        ("deploy site", DEPLOYED),
        ("inspect", DEPLOYED),
        ("run", DEPLOYED),
        ("status", DEPLOYED),
        ("site models", "no model yet"),
        ("evaluate", DEPLOYED),
        ("keygen", r"site\.key\.pub"),
        ("deploy add", r"federation/sites/south .* its own site\.key"),
        ("revoke", "Revoked south"),
        ("renew", "Renewed"),
        ("pack", "--backbone open_clip:local-dir:.*/encoder"),
    ],
    "security": [
        ("pending", "No run awaits approval"),
        ("approve", DEPLOYED),
        ("decline", DEPLOYED),
        ("site log", "record is empty"),
        ("restart-record", "record is whole"),
        ("secure-aggregation", rf"under secure aggregation.* test north {GOOD}"),
        ("dp.epsilon", r"test north \d.* ε = 8 and δ = 1e-06 for each image"),  # noise has no seed
    ],
    "results": [("run", REAL_DATA), *[("compare", REAL_DATA)] * 6],
    "extending": [
        ("class Smooth", rf"Smooth, kept round \d of 2.* test p=1\.0 {GOOD}"),
        ("smooth:Smooth", rf"fedavg {GOOD} smooth:Smooth {GOOD}.* smooth\.amount=0\.(05|2)"),
        ("class Centred", rf"Centred, kept round \d of 2.* test p=1\.0 {GOOD}"),
        ("new", "Wrote my-app"),
        ("RobustFedAvg", r"tensor\(2\)$"),
        ("OwnSite", r"0\.[5-9]\d* 3$"),
    ],
    "reference": [
        ("mine.yaml", r"^feduni .* 30 rounds.* lr=0\.001"),
        ("run.folder", r"runs/\S*feduni-colored-digits\S* 0\.[789]"),
    ],
}


def examples_of(page):
    """The page's `fedcausal` commands and Python programs in order, and the files that it shows."""
    text = PAGES[page].read_text().replace("\\\n", " ")
    for cell, digit in CELLS.items():
        text = text.replace(cell, digit)
    examples, files = [], {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if named := re.match(r"# (\w+\.(py|yaml))\n", block):
            files[named[1]] = block
        if language == "python":
            examples.append(block)
        elif language == "sh":
            examples += re.findall(r"^fedcausal .*", block, re.M)
    return examples, files


def words_of(command):
    return shlex.split(command, comments=True)[1:]


def output_of(example, encoder):
    """Run a command or a program in this process. Returns what it printed, in single spaces."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), pytest.MonkeyPatch.context() as patch:
        patch.setattr("signal.signal", lambda *_: None)
        if example.startswith("fedcausal "):
            patch.setattr(sys, "argv", ["fedcausal", *at_small_scale(words_of(example), encoder)])
            with pytest.raises(SystemExit) as stop:
                main()
            assert not stop.value.code, output.getvalue()
        else:
            Path("example.py").write_text(example)
            runpy.run_path("example.py", run_name="__main__")
    return " ".join(output.getvalue().replace("─", " ").split())


def at_small_scale(words, encoder):
    words = [encoder if word.startswith("hf:") else word for word in words]
    if words[0] in ("run", "compare"):
        words += ["--engine", "inline"]
        is_ours = {"cells", "chest.csv", "biopsies"} & {*words}
        words += ["--backbone", encoder] if is_ours and "--backbone" not in words else []
        words += [] if "runs/cells" in words else ["--set", "report=false"]
    return [*words, "--backbone", "open_clip:hf-hub:org/clip"] if "hub" in words else words


def check_page(page, encoder):
    examples, files = examples_of(page)
    for name, content in files.items():
        Path(name).write_text(content)
    for example, (text, pattern) in zip(examples, EXPECTED.get(page, ()), strict=True):
        assert text in example
        if pattern in (DEPLOYED, REAL_DATA, SERVED):
            check_flags_and_settings(words_of(example))
        elif pattern == LABELLED:
            answer_page(words_of(example))
        else:
            output = output_of(example, encoder)
            assert re.search(pattern, output), f"{example}\n{output}"


def answer_page(words):
    """Give `label` the true class of each image that it shows."""
    paths = sorted(Path("north-test").glob("*/*"))
    images = fedcausal_app.load(words[1]).read(paths)
    truths = {picture_url(image.pixels): image.path.parent.name for image in images}
    with serving(*words, "--port", "0") as address, httpx.Client(trust_env=False) as client:
        state = client.get(f"http://{address}/state").json()
        while state["picture"]:
            answer = {"step": state["step"], "label": truths[state["picture"]]}
            state = client.post(f"http://{address}/answer", json=answer).json()


def command_of(words):
    """The real command that these words begin with, and the rest of them."""
    command, words = typer.main.get_command(app), list(words)
    while words and hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command, words


def check_flags_and_settings(words):
    command, arguments = command_of(words)
    given = command.make_context("fedcausal", arguments).params
    if command.name in ("run", "compare"):
        keys = "method", "data", "preset", "backbone", "rounds"
        assert resolve({key: given.get(key) for key in keys} | {"set": given["pairs"]}).out
        recipe = given.get("recipe")
        assert recipe in (None, *shipped("recipe")) or (ROOT / recipe).is_file()


@pytest.fixture(scope="module")
def encoder(clip):
    return f"open_clip:local-dir:{clip}"


@pytest.fixture(scope="module")
def follow_tutorial(tmp_path_factory, domains, encoder):
    """A function, so that it first runs within a test, where charts are quick."""

    @cache
    def follow():
        with chdir(tmp_path_factory.mktemp("tutorial")):
            for domain, lab in LABS.items():
                shutil.copytree(domains / domain, f"cells/{lab}")
            for folder in ("north-labelled", "north-test"):
                shutil.copytree("cells/north", folder)
            Path("incoming").mkdir()
            rows = ["path,label,scanner"]
            for n, path in enumerate(sorted(Path("north-labelled").glob("*/*"))):
                shutil.copy(path, f"incoming/{n}.png")
                rows.append(f"{path},{path.parent.name},{'old' if n % 2 else 'new'}")
            Path("north.csv").write_text("\n".join(rows))
            shutil.copy("north-test/two/00.png", "one.png")
            paths = sorted(Path("cells").glob("*/*/*.png"))
            rows = [f"{p},{p.parent.name},{p.parts[1]},d{n // 2}" for n, p in enumerate(paths)]
            Path("cells.csv").write_text("\n".join(["path,label,lab,donor", *rows]))
            check_page("tutorial", encoder)
            return Path.cwd()

    return follow


@pytest.mark.parametrize("page", [page for page in PAGES if page != "tutorial"])
def test_examples_give_what_they_should(page, follow_tutorial, encoder, empty_hub):
    shutil.copytree(follow_tutorial(), ".", dirs_exist_ok=True)
    Path("labels.csv").unlink()
    if page == "security":
        output_of(examples_of("deployment")[0][0], encoder)
    if page == "models":
        put_in_hub_cache(encoder.removeprefix("open_clip:local-dir:"), "org/clip")
    if page == "tasks":
        write_findings_and_cases()
    check_page(page, encoder)


def write_findings_and_cases():
    rows = ["path,site,effusion,mass"]
    for number, path in enumerate(sorted(Path("cells").glob("*/*/*.png"))):
        _, lab, digit, _ = path.parts
        rows.append(f"{path},{lab},{int(digit == 'one')},{int(digit != 'two')}")
        case = Path("biopsies", lab, digit, f"{lab[0]}{number % 60 // 5}")
        case.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, case / f"{number % 5}.png")
    Path("chest.csv").write_text("\n".join(rows))


def test_the_tutorial_ends_with_a_served_calibrated_model(follow_tutorial):
    folder, serve = follow_tutorial(), examples_of("tutorial")[0][-2]
    assert "<img" in (folder / "cells.html").read_text()
    assert "north" in (folder / "runs/cells/report.html").read_text()
    curl = rf"{serve}\ncurl --data-binary @(\S+) http://127.0.0.1:8000(\S+)"
    image, route = re.search(curl, PAGES["models"].read_text()).groups()
    with serving(*words_of(serve), "--port", "0", cwd=folder) as address:
        content = (folder / image).read_bytes()
        answer = httpx.post(f"http://{address}{route}", content=content, trust_env=False).json()
    assert answer["label"] == "two"
    assert answer["doubt"] is None


@pytest.mark.parametrize("page", PAGES)
def test_prose_names_real_commands_settings_and_scripts(page):
    text = PAGES[page].read_text()
    quoted = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    for span in quoted:
        if span.startswith("fedcausal "):
            command, arguments = command_of(words_of(span))
            flags = {flag for parameter in command.params for flag in parameter.opts}
            assert {word for word in arguments if word.startswith("--")} <= flags
    keys = {match[1] for span in quoted if (match := re.match(r"(?:--set )?([a-z.-]+)=", span))}
    known = {row[0] for row in TOPICS["settings"]()} | {"set", "resume", "labels.mono"}
    assert keys <= known
    scripts = re.findall(r"(?:python benchmarks/|\| `)(\w+\.py) ", text)
    assert [name for name in scripts if not (ROOT / "benchmarks" / name).is_file()] == []


def test_the_reference_has_ten_everyday_settings_and_then_the_schemas():
    everyday, _, rest = PAGES["reference"].read_text().partition("\n## All settings\n")
    rows = re.findall(r"^\| `(.*?)` \| `?(.*?)`? \| (.*) \|$", rest, re.M)
    is_in_manual = runpy.run_path(str(ROOT / "docs/generate.py"))["is_in_manual"]
    expected = [row for row in TOPICS["settings"]() if is_in_manual(row[0])]
    assert [list(row) for row in rows] == expected, "Run: python docs/generate.py"
    first = re.findall(r"^\| `(.*?)` \|", everyday.split("\n\n")[2], re.M)
    assert len(set(first) & {key for key, _, _ in rows}) == 10


def test_the_architecture_names_every_package_and_only_real_code():
    text, package = PAGES["architecture"].read_text(), ROOT / "fedcausal_app"
    packages = {path.parent.name for path in package.glob("*/__init__.py")}
    assert set(re.findall(r"`(\w+)/`", text.split("## Layers")[1])) == packages
    source = "\n".join(path.read_text() for path in package.rglob("*.py"))
    tour = text.split("## Five types")[1].split("## Layers")[0]
    names = set(re.findall(r"`(?:\w+\.)?(\w+)`", tour)) - {"auto", "json", "private"}
    assert names <= set(re.findall(r"(?:def|class) (\w+)", source))


def anchors_of(path):
    """As GitHub makes them from the headings."""
    text = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_their_anchors_lead_somewhere(page):
    path = PAGES[page]
    links = re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", path.read_text())
    assert links
    for name, anchor in links:
        target = path.parent / name if name else path
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(\w+)\.md\)", PAGES["README"].read_text(), re.M)
    assert {*listed, "README"} == PAGES.keys()
