"""Zero-shot, FedCLIP, PromptFL and FAA-CLIP, on a tiny real CLIP."""

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from support import CLASSES, final_hash, rounds_of, site_round, weights_of

import fedcausal_app
from fedcausal_app.methods import registry
from fedcausal_app.methods.baselines.clip import pairing_loss
from fedcausal_app.methods.rounds import ServerRound, ServerState, Update
from fedcausal_app.models.backbones import build_backbone
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.stored.arrays import read_arrays

PHOTO = "a photo of a"


@pytest.fixture(scope="module")
def reference(clip):
    """open_clip's own model, transform and tokenizer."""
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{clip}")
    return model.eval(), transform, open_clip.get_tokenizer(f"local-dir:{clip}")


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "zero-shot"},
        {"method": "caufed-clip"},
        {"method": "fedclip"},
        {"method": "faa-clip"},
        {"method": "promptfl"},
        {"method": "promptfl", "promptfl": {"words": PHOTO, "tokens": 3}},
    ],
    ids=lambda settings: settings["method"],
)
def test_before_any_training_it_is_open_clips_zero_shot(on_clip, domains, reference, settings):
    model, transform, tokenizer = reference
    paths = sorted(domains.glob("blue/*/*"))
    images = torch.stack([transform(Image.open(path)) for path in paths])
    with torch.no_grad():
        logits = model.get_logits(images, tokenizer([f"a photo of a {c}." for c in CLASSES]))[0]
    run = on_clip(rounds=0, **settings)
    ours = np.stack([one.log_probabilities for one in fedcausal_app.load(run).predict(paths)])
    assert ours == pytest.approx(logits.log_softmax(dim=1).numpy(), abs=1e-3)
    expected = np.mean(logits.argmax(dim=1).numpy() == np.repeat(range(3), 20))
    assert run.result["tests"]["blue"]["accuracy"] == expected > 0.6


@pytest.mark.parametrize("method", ["caufed-clip", "fedclip", "faa-clip", "promptfl"])
def test_training_beats_zero_shot_which_is_shown_beside_it(on_clip, method):
    zero_shot = on_clip(method="zero-shot").result
    run = on_clip(method=method, rounds=8, lr=0.01, optimizer="adam", weight_decay=0, batch_size=48)
    result = run.result
    assert result["zero_shot"] == {key: zero_shot[key] for key in ("validation", "tests")}
    assert result["selected_round"] > 0
    first, *_, last = (record["sites"]["grey"]["train"]["loss"] for record in rounds_of(run)[1:])
    assert last < first
    assert result["validation"]["loss"] < zero_shot["validation"]["loss"]


def test_a_clip_that_trains_is_shown_beside_the_untrained_one(on_clip):
    expected = on_clip(method="zero-shot").result["tests"]
    assert on_clip(method="fedavg").result["zero_shot"]["tests"] == expected


def test_a_prompt_that_leaves_no_room_for_the_class_is_refused(on_clip):
    with pytest.raises(fedcausal_app.InputError, match="'one' and 'two' as the same"):
        on_clip(method="promptfl", promptfl={"tokens": 40})


def test_the_preset_paper_has_the_published_values(clip):
    given = {"backbone": f"open_clip:local-dir:{clip}", "preset": "paper"}
    for method in ("caufed-clip", "fedclip", "faa-clip"):
        settings = resolve(given | {"method": method})
        assert (settings.lr, settings.lr_schedule) == (5e-5, "constant")
    promptfl = registry.create(resolve(given | {"method": "promptfl"}))
    assert (promptfl.settings.optimizer, promptfl.options.tokens) == ("sgd", 16)


def test_fedclips_loss_is_clips():
    images, texts = (torch.nn.functional.normalize(torch.randn(n, 5)) for n in (6, 3))
    labels = torch.tensor([0, 2, 2, 1, 0, 2])
    expected = open_clip.ClipLoss()(images, texts[labels], torch.tensor(7.0))
    assert pairing_loss(7 * images @ texts.T, labels).item() == pytest.approx(expected.item())


def test_promptfl_averages_the_prompts_in_any_order(clip):
    method = registry.create(
        resolve({"method": "promptfl", "backbone": f"open_clip:local-dir:{clip}"})
    )
    contexts = np.random.default_rng(0).normal(size=(2, 4, 16)).astype(np.float32)
    updates = [Update(str(n), {}, 5, {"context": one}) for n, one in enumerate(contexts)]
    server = ServerRound(1, CLASSES, [], {}, {}, [], None)
    for order in (updates, updates[::-1]):
        state = method.aggregate(ServerState({}), order, server)
        assert state.broadcast["context"] == pytest.approx(contexts.mean(axis=0))


def test_faa_clips_adversary_pushes_the_adapter_the_other_way(monkeypatch):
    def gradients(weight):
        torch.manual_seed(0)
        method = registry.create(resolve({"method": "faa-clip", "faa-clip": {"lambda": weight}}))
        model = method.build_model(build_backbone("mlp", 4), CLASSES).train()
        torch.nn.init.normal_(model.head.anchors)
        gaussian = {"mean": torch.ones(256), "root": torch.eye(256)}
        local = site_round(method.settings, model, broadcast=gaussian)
        method.start(local)
        method.loss(local, torch.rand(6, 3, 4, 4), torch.arange(6) % 3).backward()
        assert model.adapter[1].num_batches_tracked == 1  # the reference leaves no trace
        return model.adapter[3].weight.grad

    plain, reversed_ = gradients(0), gradients(0.5)
    monkeypatch.setattr(
        "fedcausal_app.methods.baselines.clip.reverse_gradient", lambda values: values
    )
    assert (reversed_ - plain).abs().max() > 1e-4
    assert torch.allclose(reversed_ - plain, plain - gradients(0.5), atol=1e-6)


def test_faa_clips_reference_is_the_pooled_gaussian_and_its_adversary_stays_home(on_clip):
    class Site:
        def __init__(self, features):
            self.features = lambda split: (torch.from_numpy(features), None)

    run = on_clip(method="faa-clip")
    assert final_hash(run) != final_hash(on_clip(method="faa-clip", set="faa-clip.lambda=0"))
    assert any("adversary" in key for key in read_arrays(next(run.folder.glob("sites/*/grey/*"))))
    assert {key.split(".")[0] for key in weights_of(run)} == {"adapter", "head"}

    method = registry.create(resolve({"config": run.folder / "config.yaml"}))
    parts = np.split(np.random.default_rng(0).gamma(2, size=(50, 4)), [10])
    answers = {
        n: {k: v.numpy() for k, v in method.answer(Site(x), "").items()}
        for n, x in enumerate(parts)
    }
    server = ServerRound(0, CLASSES, [], {}, {0: 10, 1: 40}, [], lambda *_: answers)
    root = method.begin(ServerState({}), server).broadcast["root"]
    assert root.T @ root == pytest.approx(np.cov(np.concatenate(parts).T, bias=True), abs=1e-5)


def test_a_run_prints_zero_shot_beside_its_result(on_clip, capsys):
    on_clip(method="fedclip", progress=True)
    assert "Zero-shot" in capsys.readouterr().out
