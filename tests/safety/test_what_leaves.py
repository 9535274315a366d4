"""What leaves a site, and what a run's shared files hold, when no option is set."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Error
from messages import TRAIN, arrays_in, fields_in
from PIL import Image
from support import (
    CLASSES,
    FOLDER_RUN,
    Profiled,
    contents,
    run_on_grid,
    save_image,
    weights_of,
)

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app._flower.grids import NODE_LOST
from fedcausal_app.deployment.site.profile import read_profile
from fedcausal_app.settings.schema import AT_SITES
from fedcausal_app.stored.run_folder import record_failure

RUN = FOLDER_RUN | {"method": "fedavg", "out": "out", "optimizer": "sgd", "data": AT_SITES}
PLAIN = {"secure_aggregation": False}


@pytest.fixture
def root(domains):
    return Path(shutil.copytree(domains, "set")).absolute()


def keep(count, folder):
    for path in sorted(folder.iterdir())[count:]:
        path.unlink()


def test_a_profile_without_accept_runs_only_the_installed_code():
    Path("site.yaml").write_text("name: north\ndata: images")
    assert read_profile("site.yaml").accept == "installed"


def test_a_deployment_is_secure_and_gives_the_simulations_model(domains):
    grids = Profiled(domains), Profiled(domains)
    run, _ = run_on_grid(grids[0], **RUN)
    run_on_grid(grids[1], **RUN | PLAIN | {"out": "plain"})
    shown = [any("weights/head.bias" in arrays_in(one) for one in grid.replies) for grid in grids]
    assert (run.result["secure_aggregation"], shown) == (True, [False, True])
    simulated = fedcausal_app.run(**RUN | {"out": "simulated", "data": domains})
    assert simulated.result["secure_aggregation"] is False
    for name, array in weights_of(simulated).items():
        np.testing.assert_allclose(weights_of(run)[name], array, atol=1e-5)


@pytest.mark.parametrize("method", ["fedavg", "fedomg"])
def test_a_lone_source_trains_without_a_secure_sum(method, domains):
    run, events = run_on_grid(Profiled(domains), **RUN | {"target": "blue,grey", "method": method})
    assert run.result["secure_aggregation"] is False
    assert any("one site trains" in one.get("text", "") for one in events)


@pytest.mark.parametrize("settings", [{"server_rule": "median"}, {"fraction_train": 0.7}])
def test_what_would_show_one_site_needs_secure_aggregation_turned_off(settings, domains):
    with pytest.raises(InputError, match="secure-aggregation=false"):
        run_on_grid(Profiled(domains), **RUN | {"target": None} | settings)
    run_on_grid(Profiled(domains), **RUN | {"target": None} | settings | PLAIN)


def test_a_secure_sum_waits_for_a_site_that_restarts(domains):
    class Restarting(Profiled):
        has_restarted = False

        def respond(self, message, context):
            if message.metadata.message_type == TRAIN and not self.has_restarted:
                self.has_restarted = True
                return Error(NODE_LOST, "its node went offline")
            return super().respond(message, context)

    run, events = run_on_grid(Restarting(domains), **RUN)
    unbroken, _ = run_on_grid(Profiled(domains), **RUN | {"out": "unbroken"})
    assert any("begins again" in one.get("text", "") for one in events)
    assert run.result["final_weights_sha256"] == unbroken.result["final_weights_sha256"]


@pytest.mark.parametrize("count", [1, 5])
def test_without_it_no_sum_is_that_of_a_few_images(count, root):
    """Of five files, four would train. A class's column of ZᵀY is the sum of its features."""
    keep(count, root / "grey" / "one")
    grid, settings = Profiled(root), {"method": "fedcausal", "fedcausal": {"weight": 0}}
    run, _ = run_on_grid(grid, **RUN | PLAIN | settings | {"rounds": 0})
    sums = [arrays_in(one) for one in grid.replies if "sums/0/0/zy" in arrays_in(one)]
    grey, yellow = (np.abs(one["sums/0/0/zy"]).sum(axis=0) > 0 for one in sums)
    assert (grey.tolist(), yellow.tolist()) == ([False, True, True], [True] * 3)
    assert not run.result["sites"]["grey"]["counts"]["train"].get("one")


def test_a_site_with_a_few_images_declines_to_send_their_scores(root):
    for name in CLASSES:
        keep(1, root / "blue" / name)
    result = run_on_grid(Profiled(root), **RUN)[0].result
    assert (result["tests"], "under 5 images" in result["declined"]["blue"]) == ({}, True)


def test_require_covers_a_test_part_and_a_site_that_only_evaluates(root):
    (root / "grey").rename("train")
    for name in CLASSES:
        for number in range(4):
            save_image(root / "grey" / "test" / name / f"{number}.png")
    Path("train").rename(root / "grey" / "train")
    settings, evaluates = RUN | {"target": None}, {"role": "evaluate"}
    tested = run_on_grid(Profiled(root, blue=evaluates), **settings)[0].result["tests"]
    assert list(tested) == ["blue", "grey/test"]

    terms = {"require": "secure-aggregation"}
    grid = Profiled(root, blue=evaluates | terms, grey=terms)
    result = run_on_grid(grid, **settings | {"out": "required"})[0].result
    assert (result["tests"], list(result["declined"])) == ({}, ["blue"])
    assert not any("tests" in fields_in(one) for one in grid.replies if not isinstance(one, Error))


def test_a_runs_files_name_no_image_and_show_none(root):
    for path in list(root.glob("*/*/*")):
        path.rename(path.with_stem(f"SMITH_{path.stem}"))
    shutil.copy(root / "grey/one/SMITH_00.png", root / "blue/one/SMITH_copy.png")
    shutil.copy(root / "grey/one/SMITH_01.png", root / "grey/two/SMITH_other label.png")
    (root / "grey/one/SMITH_damaged.png").write_text("no picture")
    Image.new("RGB", (16, 16)).save(root / "yellow/two/SMITH_blank.png")
    (root / "grey/SMITH_folder").mkdir()
    run = fedcausal_app.run(**RUN | {"report": True, "data": root})
    assert len(run.result["warnings"]) >= 3
    assert [name for name, content in contents(run).items() if b"SMITH" in content] == []
    assert "Counterfactuals, " not in (run.folder / "report.html").read_text()
    assert "Counterfactuals, " in fedcausal_app.write_report(run, pictures=True).read_text()


def test_an_update_that_would_show_one_site_as_a_difference_needs_its_word(domains):
    settings = RUN | {"target": None, "secure_aggregation": True, "data": domains}
    fedcausal_app.run(**settings, domains="grey,yellow")
    with pytest.raises(InputError, match=r"differ by those of 'blue' alone.* --reveal"):
        fedcausal_app.update("out", add="blue", out="new", progress=False)
    new = fedcausal_app.update("out", add="blue", out="new", progress=False, reveal=True)
    assert new.result["trained_on"] == ["blue", "grey", "yellow"]


def test_a_failed_runs_folder_names_no_image(domains):
    root = Path(shutil.copytree(domains, "images"))
    run = fedcausal_app.run(**FOLDER_RUN | {"rounds": 1}, data=root, out="out")
    for path in root.glob("grey/*/*"):
        path.rename(path.with_stem(f"Smith {path.stem}")).write_text("no image")
    with pytest.raises(InputError, match="Smith") as caught:
        fedcausal_app.resume(run, rounds=2)
    record_failure(run.folder, caught.value)
    assert "cannot be used" in (run.folder / "error.txt").read_text()
    assert "Smith" not in (run.folder / "error.txt").read_text()
