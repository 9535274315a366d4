import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FOLDER_RUN, final_hash, quick_run, weights_of

import fedcausal_app
from fedcausal_app.clients.augment import crop_and_mirror, jitter_colours
from fedcausal_app.clients.state import StateStore
from fedcausal_app.clients.training import plan_batches, schedule
from fedcausal_app.settings import Settings
from fedcausal_app.stored.arrays import read_arrays

sizes = st.integers(1, 70)


@given(sizes, sizes, st.integers(1, 3))
def test_an_epoch_shows_every_image_once(count, size, epochs):
    settings = Settings(batch_size=size, local_epochs=epochs)
    batches = list(plan_batches(count, settings, np.random.default_rng(0)))
    assert np.bincount(np.concatenate(batches)).tolist() == [epochs] * count
    assert max(map(len, batches)) <= size


@given(sizes, sizes, st.integers(1, 20))
def test_steps_are_full_batches_of_distinct_images(count, size, steps):
    settings = Settings(batch_size=size, local_steps=steps)
    batches = plan_batches(count, settings, np.random.default_rng(0))
    assert [len(set(batch)) for batch in batches] == [min(size, count)] * steps


def test_the_cosine_schedule():
    settings = Settings(rounds=3, lr_schedule="cosine")
    assert [schedule(settings, number) for number in (1, 2, 3)] == pytest.approx([1, 0.75, 0.25])


def test_augmentation_crops_and_mirrors_but_keeps_colour():
    ramp = torch.linspace(0, 1, 32).expand(400, 3, 32, 32) * torch.tensor([1, 0.5, 0]).view(3, 1, 1)
    output = crop_and_mirror(ramp, torch.Generator().manual_seed(0))
    assert torch.allclose(output[:, 1], output[:, 0] / 2)
    widths = output[:, 0, 0, -1] - output[:, 0, 0, 0]
    assert 0.4 < (widths < 0).float().mean() < 0.6
    assert 0.7 < widths.abs().min() < 0.8


@pytest.mark.parametrize(("size", "meaning"), [(32, "none"), (64, "standard")])
def test_automatic_augmentation_is_for_photographs(domains, size, meaning):
    settings = FOLDER_RUN | {"data": domains, "method": "fedavg", "image_size": size, "rounds": 1}
    hashes = {
        name: final_hash(fedcausal_app.run(**settings, augment=name))
        for name in ("auto", "none", "standard")
    }
    assert hashes["auto"] == hashes[meaning]
    assert hashes["none"] != hashes["standard"]


@pytest.mark.parametrize(("batch_size", "batches_seen"), [(1, 0), (4, 3)])
def test_batch_norm_trains_at_any_batch_size_and_keeps_its_counter(
    domains, batch_size, batches_seen
):
    settings = FOLDER_RUN | {"backbone": "timm:test_resnet", "rounds": 1, "method": "fedavg"}
    run = fedcausal_app.run(**settings, data=domains, pretrained=False, batch_size=batch_size)
    weights = read_arrays(run.folder / "model/model.safetensors")
    counter = weights["backbone.network.bn1.num_batches_tracked"]
    assert (counter.dtype, counter.shape, counter) == (np.int64, (), batches_seen)
    assert weights["head.weight"].any()


@pytest.mark.parametrize("method", ["fedavg", "feduni", "fedcausal"])
def test_fixed_batch_norm_keeps_its_statistics_and_still_learns_its_shift(domains, method):
    settings = FOLDER_RUN | {"backbone": "timm:test_resnet", "rounds": 1, "method": method}
    if method == "fedcausal":
        settings |= {"fedcausal.closed-form": False}  # or the untrained round 0 may be kept
    run = fedcausal_app.run(**settings, data=domains, pretrained=False, batch_norm="fixed")
    weights = read_arrays(run.folder / "model/model.safetensors")
    means = [value for name, value in weights.items() if name.endswith("running_mean")]
    assert means
    assert not np.concatenate(means).any()
    assert weights["backbone.network.bn1.bias"].any()


def test_a_round_can_be_repeated_from_the_private_state_before_it(tmp_path):
    store = StateStore(tmp_path, "run", "site")
    assert store.load(before=1) == {}
    for number in (1, 2, 5):
        store.save(number, {"round": np.array(number)})
    assert (store.load(before=5)["round"], store.load(before=6)["round"]) == (2, 5)
    assert len(list(store.folder.iterdir())) == 2


def test_site_names_neither_collide_nor_leave_the_folder(tmp_path):
    names = ["a/0", "a-0", "A-0", "..", "../..", "/etc", "é", "è", "x" * 300]
    folders = [StateStore(tmp_path, "run", name).folder.resolve() for name in names]
    assert {folder.parent for folder in folders} == {tmp_path / "run"}
    assert len({folder.name.lower() for folder in folders}) == len(names)


@pytest.mark.parametrize("method", ["fedavg", "fedprox", "scaffold", "feduni"])
def test_micro_batches_sum_to_the_whole_batch(method):
    settings = {"method": method, "optimizer": "sgd", "lr": 0.1, "batch_size": 24}
    settings |= {"feduni": {"generator": False, "compressor": False}, "validate_every": 9}
    whole, pieces = (weights_of(quick_run(**settings, micro_batch=size)) for size in (None, 6))
    assert whole["head.weight"].any()
    for name, array in whole.items():
        np.testing.assert_allclose(pieces[name], array, atol=1e-5)


def test_jitter_changes_each_images_colour_and_greys_a_tenth():
    orange = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1).expand(1000, 3, 4, 4)
    colours = jitter_colours(orange, torch.Generator().manual_seed(0))[:, :, 0, 0]
    assert 0.07 < (colours.std(dim=1) < 1e-4).float().mean() < 0.13
    assert set(colours.argmax(dim=1).tolist()) == {0, 1, 2}
    luma = colours @ torch.tensor([0.299, 0.587, 0.114]) / 0.4185
    assert (luma.min(), luma.max()) == pytest.approx((0.6, 1.4), abs=0.01)
