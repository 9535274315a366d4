import numpy as np
import pytest
import torch
from messages import (
    ANALYSE,
    TEST,
    arrays_in,
)
from support import CLASSES, FOLDER_RUN, final_hash, rounds_of, site_round
from torch.distributions import Normal, kl_divergence

import fedcausal_app
from fedcausal_app import InputError
from fedcausal_app.common.preprocessing import Preprocessing
from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.methods import registry
from fedcausal_app.methods.caufed_clip import prompt_loss
from fedcausal_app.methods.prompts import SlowPrompt, prompts_for
from fedcausal_app.methods.rounds import Update
from fedcausal_app.methods.site_axes import fit_eraser
from fedcausal_app.models.backbones import standardise
from fedcausal_app.models.causal import CausalModule, Eraser
from fedcausal_app.models.frozen import CachedBackbone, Encoder
from fedcausal_app.models.text import Prompts
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.settings import Settings
from fedcausal_app.stored.arrays import read_arrays


def test_the_elbo_is_equation_7_averaged_over_dimensions():
    torch.manual_seed(0)
    module, x = CausalModule(6, 4), standardise(torch.randn(5, 6))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    s, z, c, negative_elbo = module.sample(x, torch.Generator().manual_seed(1))

    def normal(gaussian):
        return Normal(gaussian.mean, gaussian.log_variance.exp().sqrt())

    p_x = Normal((s + z) / 2 + module.p_x(torch.cat([s, z], dim=1)), 1)
    elbo = (
        p_x.log_prob(x)
        + np.log(2 * np.pi) / 2
        - kl_divergence(normal(module.q_c(s, z)), Normal(0.0, 1.0))
        - kl_divergence(normal(module.q_s(x)), normal(module.p_s(c)))
        - kl_divergence(normal(module.q_z(x)), normal(module.p_z(c)))
    )
    assert negative_elbo.item() == pytest.approx(-elbo.mean().item(), rel=1e-5)
    draws = module.sample(x[:1].expand(20_000, -1), torch.Generator().manual_seed(2)).s
    assert torch.allclose(draws.std(dim=0), normal(module.q_s(x)).stddev[0], rtol=0.03)


def test_the_prompt_loss_is_equation_3_and_images_of_one_class_do_not_repel():
    logits = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    pairs = logits.exp().numpy()
    by_hand = -np.log([pairs.diagonal() / pairs.sum(axis) for axis in (0, 1)]).mean()
    assert prompt_loss(logits, torch.arange(4)).item() == pytest.approx(by_hand, rel=1e-5)
    labels = torch.tensor([0, 0, 1, 1, 1])
    assert prompt_loss(50 * torch.eye(2)[labels], labels).item() == pytest.approx(0, abs=1e-6)


def test_gradients_gathered_at_the_anchors_are_those_of_the_whole_pass(clip):
    settings = Settings(backbone=f"open_clip:local-dir:{clip}", optimizer="sgd")
    prompts, pulls = prompts_for(settings, CLASSES), torch.randn(3, 3, 32)
    slow = SlowPrompt(
        site_round(settings, None, {"train": range(6)}), prompts, prompts.context(), 1
    )
    for pull in pulls:
        slow.before_step(2)
        (slow.anchors * pull).sum().backward()
    slow.before_step(2)

    context = prompts.context().requires_grad_()
    torch.stack([(prompts.anchors(context) * pull).sum() for pull in pulls]).mean().backward()
    assert torch.allclose(slow.context, context - context.grad, atol=1e-5)
    assert torch.allclose(slow.anchors, prompts.anchors(slow.context))


def test_one_step_in_a_round_goes_about_as_far_as_one_in_each_epoch(clip):
    settings = Settings(backbone=f"open_clip:local-dir:{clip}", optimizer="sgd", momentum=0)
    prompts, pull, moves = prompts_for(settings, CLASSES), torch.randn(3, 32), []
    for once in (True, False):
        local = site_round(settings, None, {"train": range(4)})
        slow = SlowPrompt(local, prompts, prompts.context(), 1e-3, once)
        for _ in range(6):
            slow.before_step(2)
            (slow.anchors * pull).sum().backward()
        slow.descend()
        moves.append(slow.context.detach() - prompts.context())
    assert (moves[0] - moves[1]).norm() < 0.05 * moves[1].norm()


@pytest.mark.parametrize(("step", "epochs"), [("epoch", 3), (None, 1)])
def test_the_text_encoder_runs_once_a_round_or_once_an_epoch(step, epochs, on_clip, monkeypatch):
    calls, original = [], Prompts.anchors

    def counting(self, context=None):
        calls.append(torch.is_grad_enabled())
        return original(self, context)

    monkeypatch.setattr(Prompts, "anchors", counting)
    on_clip(
        method="caufed-clip",
        rounds=1,
        local_steps=None,
        local_epochs=3,
        batch_size=8,
        caufed_clip={"prompt-step": step},
    )
    sites, prompts = 2, 2
    assert sum(calls) == sites * prompts * epochs


@pytest.mark.parametrize("backbone", [{}, {"backbone": "mlp", "frozen": True}], ids=["clip", "mlp"])
def test_l_prompts_learn_apart_and_no_message_holds_one_or_the_encoder(
    on_clip, monkeypatch, backbone
):
    sent, push = [], InlineGrid.push_messages

    def recording(self, messages):
        keys = push(self, messages := list(messages))
        for message in [*messages, *(self._replies[key] for key in keys)]:
            if message.metadata.message_type in (ANALYSE, TEST):
                continue
            sent.extend(arrays_in(message.content).items())
        return keys

    monkeypatch.setattr(InlineGrid, "push_messages", recording)
    run = on_clip(method="caufed-clip", lr=0.01, **backbone)
    private = [read_arrays(path)["l-prompt"] for path in run.folder.glob("sites/*/*/*")]
    assert len({prompt.tobytes() for prompt in private}) == 4  # two sites, two rounds
    everything = b"".join(array.tobytes() for _, array in sent)
    assert not any(prompt[0].tobytes() in everything for prompt in private)
    parts = {name.rpartition("/")[2].split(".")[0] for name, _ in sent}
    of_text = set() if backbone else {"context", "zero-shot error"}
    assert parts == {"causal", "head", "eraser", "counts", "sums", *of_text}


@pytest.mark.parametrize("width", [512, 768, 1024, 2048])
def test_a_message_is_under_10_mb(width):
    backbone = CachedBackbone(Encoder("any", True, "", "", [], width, Preprocessing(224)))
    method = registry.create(resolve({"method": "caufed-clip", "backbone": "cnn"}))
    model = method.build_model(backbone, ["c"] * 65)
    assert sum(array.nbytes for array in model.get_weights().values()) < 10e6


@pytest.mark.parametrize("backbone", [{}, {"backbone": "mlp", "frozen": True}], ids=["clip", "mlp"])
def test_each_switch_removes_its_part(on_clip, backbone):
    def run(*switches):
        return on_clip(method="caufed-clip", set=[f"caufed-clip.{s}" for s in switches], **backbone)

    switches = ["causal=false", "elbo=0", "g-prompt=0", "l-prompt=0", "learn-prompts=false"]
    runs = {switch: run(switch) for switch in switches}
    assert len({final_hash(one) for one in [run(), *runs.values()]}) == 6
    assert not (runs["l-prompt=0"].folder / "sites").exists()
    assert "elbo" not in rounds_of(runs["causal=false"])[1]["sites"]["grey"]["train"]
    with pytest.raises(InputError, match="nothing is left to train"):
        run("causal=false", "learn-prompts=false")


def test_it_trains_a_wide_resnet(domains):
    settings = {"method": "caufed-clip", "backbone": "wrn-40-2", "rounds": 3, "local_steps": 12}
    run = fedcausal_app.run(**FOLDER_RUN | settings | {"lr": 2e-3}, data=domains)
    assert not run.result["frozen"]
    assert rounds_of(run)[-1]["validation"]["accuracy"] > 0.7


def test_erasing_gives_all_domains_one_mean_whatever_their_classes():
    rng, counts = np.random.default_rng(0), np.array([[30.0, 5], [4, 20], [9, 9], [1, 7]])
    classes, styles = rng.normal(size=(2, 6)), rng.normal(size=(2, 6))[[0, 0, 1, 1]]
    means, domains = classes + styles[:, None], dict(zip("abcd", "xxyy", strict=True))
    updates = [
        Update(site=site, weights={}, examples=1, extras={"sums": mean * n[:, None], "counts": n})
        for site, mean, n in zip(domains, means, counts, strict=True)
    ]
    eraser = Eraser(6, 3)
    fitted = fit_eraser(updates, domains, 3)
    eraser.load_state_dict({k.removeprefix("eraser."): torch.tensor(v) for k, v in fitted.items()})
    erased = eraser(torch.tensor(means).float())
    torch.testing.assert_close(erased, erased[:1].expand(4, -1, -1), atol=1e-5, rtol=0)
    assert (erased[0, 0] - erased[0, 1]).norm() > 1
    assert not fit_eraser(updates, dict.fromkeys("abcd", "x"), 3)["eraser.axes"].any()


def test_a_site_where_nothing_is_wrong_changes_nothing(on_clip, monkeypatch):
    monkeypatch.setattr("fedcausal_app.methods.caufed_clip.training_error", lambda local: 0)
    plain = {"method": "caufed-clip", "caufed-clip.site-axes": 0}
    for damping, moves in ((True, False), (False, True)):
        rounds = rounds_of(on_clip(**plain, **{"caufed-clip.damping": damping}))
        losses = [record["validation"]["loss"] for record in rounds]
        assert (losses[-1] != pytest.approx(losses[0], rel=1e-4)) == moves


@pytest.mark.parametrize(("error", "share"), [(0.1, 0.4), (0.7, 0)])
def test_zero_shot_has_a_share_where_it_is_mostly_right(on_clip, monkeypatch, error, share):
    monkeypatch.setattr(
        "fedcausal_app.methods.caufed_clip.zero_shot_error", lambda local: torch.tensor(error)
    )
    zero_shot = fedcausal_app.load(on_clip(method="zero-shot")).network
    model = fedcausal_app.load(on_clip(method="caufed-clip", lr=0.01, rounds=3)).network
    x = standardise(torch.randn(5, model.backbone.width))
    trained = model.head(model.eraser(model.causal(x)))
    assert not torch.allclose(trained, zero_shot.classify(x), atol=0.01)
    expected = share * zero_shot.classify(x) + (1 - share) * trained
    torch.testing.assert_close(model.classify(x), expected, atol=1e-3, rtol=1e-3)


def test_zero_shots_share_follows_its_error_on_the_training_images(on_clip, domains):
    run = on_clip(method="zero-shot")
    files = [*domains.glob("grey/*/*"), *domains.glob("yellow/*/*")]
    predictions = fedcausal_app.load(run).predict(files)
    right = sum(one.label == file.parent.name for one, file in zip(predictions, files, strict=True))
    error = 1 - (right - 24 * run.result["validation"]["accuracy"]) / 96
    model = fedcausal_app.load(on_clip(method="caufed-clip", lr=0.01, rounds=3)).network
    assert model.head.share.item() == pytest.approx(0.5 - error, abs=1e-5)
