import csv
import io

import pytest
import torch
from support import call_main

import fedcausal_app
from fedcausal_app.models.adaptation import adapt_predictions


def new_site(counts, lean):
    """Clusters that a classifier scores with noise, and with a lean toward the first class."""
    random = torch.Generator().manual_seed(0)
    labels = torch.repeat_interleave(torch.tensor(counts))
    truth = torch.eye(len(counts))[labels]
    features = truth + 0.15 * torch.randn(truth.shape, generator=random)
    logits = 3 * truth + torch.randn(truth.shape, generator=random)
    logits[:, 0] += lean
    return features, logits.log_softmax(dim=1), labels


def accuracies(features, predictions, labels):
    both = predictions, adapt_predictions(features, predictions)[0]
    return [(one.argmax(dim=1) == labels).float().mean().item() for one in both]


def test_it_removes_a_sites_lean():
    before, after = accuracies(*new_site([400, 400, 400, 400], lean=2.25))
    assert before < 0.8
    assert after > 0.97


def test_it_is_cautious_with_a_lean_so_strong_that_classes_might_be_missing():
    features, predictions, labels = new_site([400, 400, 400, 400], lean=2.5)
    before, after = accuracies(features, predictions, labels)
    assert 0.2 < adapt_predictions(features, predictions)[1] < 0.6
    assert before < 0.75
    assert after > 0.94


@pytest.mark.parametrize("counts", [[500, 20, 20, 20], [0, 300, 0, 0], [5, 300], [2, 2, 2, 2]])
def test_it_does_not_force_classes_to_be_equally_common(counts):
    before, after = accuracies(*new_site(counts, lean=0))
    assert after > before - 0.01


def test_a_folder_of_one_class_is_no_lean():
    features, predictions, labels = new_site([0, 80, 0, 0, 0, 0, 0], lean=2)
    before, after = accuracies(features, predictions, labels)
    assert 0.6 < before <= after


def test_a_site_of_two_classes_is_left_as_it_is():
    features, predictions, _ = new_site([0, 90, 0, 90, 0], lean=0)
    torch.testing.assert_close(adapt_predictions(features, predictions), (predictions, 0.0))


def test_one_image_is_left_as_it_is():
    features, predictions, _ = new_site([0, 1, 0], lean=0)
    assert torch.equal(adapt_predictions(features, predictions)[0], predictions)


def test_it_is_off_by_default_changes_no_training_and_is_labelled_everywhere(
    on_clip, domains, capsys, monkeypatch
):
    plain = on_clip(method="fedcausal", depths=False)
    adapted = on_clip(method="fedcausal", depths=False, adapt=True, progress=True)
    assert "test blue, adapted" in capsys.readouterr().out
    assert (plain.result["adapted"], adapted.result["adapted"]) == (False, True)
    for key in ("selected_weights_sha256", "validation", "zero_shot"):
        assert plain.result[key] == adapted.result[key]
    losses = [run.result["tests"]["blue"]["loss"] for run in (plain, adapted)]
    assert losses[0] != pytest.approx(losses[1], rel=0.01)

    for run, flag, is_adapted in [(adapted, None, 1), (plain, True, 1), (adapted, False, 0)]:
        scores = fedcausal_app.load(run, adapt=flag).evaluate(domains / "blue")
        assert scores["adapted"] == is_adapted
        assert scores["loss"] == pytest.approx(losses[is_adapted], rel=1e-3)

    (domains.parent / "broken.png").write_text("not an image")
    images = [domains.parent / "broken.png", domains / "blue"]
    status, output, errors = call_main(
        capsys, monkeypatch, "predict", plain.folder, *images, "--adapt"
    )
    rows = list(csv.DictReader(io.StringIO(output)))
    assert (status, len(rows), {row["adapted"] for row in rows[1:]}) == (0, 61, {"true"})
    assert [bool(row["label"]) for row in rows] == [False] + [True] * 60
    assert "The model adapted to these images" in errors
