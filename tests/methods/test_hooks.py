import numpy as np
import pytest
from support import final_hash, quick_run, rounds_of, weights_of

import fedcausal_app
from fedcausal_app import InputError, RunError
from fedcausal_app.common.arrays import select
from fedcausal_app.stored.arrays import read_arrays


def test_private_state_extras_questions_and_broadcasts_reach_their_ends():
    run = quick_run(method="user_methods:Tally", rounds=3)
    memory = select(read_arrays(run.folder / "checkpoint/round-000003.safetensors"), "memory")
    sources = [site for site in run.result["sites"].values() if site["role"] == "source"]
    images = sum(sum(site["counts"]["train"].values()) for site in sources)
    assert {name: value.item() for name, value in memory.items()} == {
        f"client-{index}.{key}": value
        for index in range(3)
        for key, value in {"visits": 3, "heard": images}.items()
    }


def test_a_users_method_has_settings_of_its_own_and_can_correct_gradients():
    assert final_hash(quick_run(method="user_methods:Brake")) == final_hash(
        quick_run(method="fedavg")
    )
    stopped = quick_run(method="user_methods:Brake", brake={"keep": 0})
    (prediction,) = fedcausal_app.load(stopped).predict(np.full((8, 8), 99, dtype=np.uint8))
    assert prediction.confidence == pytest.approx(0.5)
    with pytest.raises(InputError, match=r"Did you mean 'brake\.keep'"):
        quick_run(method="user_methods:Brake", brake={"kep": 0})


def test_a_round_is_scored_on_its_own_weights_when_the_server_then_replaces_them():
    settings = {"method": "user_methods:Restart", "lr_schedule": "constant"}
    alone, followed = (rounds_of(quick_run(**settings, rounds=rounds))[0] for rounds in (1, 2))
    assert alone["validation"] == followed["validation"]


def test_a_users_model_is_built_again_under_its_runs_settings():
    run = quick_run(method="user_methods:Seeded", optimizer="sgd", seed=7)
    assert fedcausal_app.load(run).network.seed == 7


def test_what_a_round_does_to_the_model_does_not_outlast_it():
    settings = {"method": "user_methods:WarmUp", "lr_schedule": "constant"}
    resumed = fedcausal_app.resume(quick_run(**settings, rounds=1), rounds=2, progress=False)
    whole = quick_run(**settings, rounds=2)
    assert final_hash(resumed) == final_hash(whole)
    second = select(read_arrays(resumed.folder / "checkpoint/round-000002.safetensors"), "weights")
    frozen = weights_of(quick_run(**settings, rounds=1))
    assert all((second[name] != frozen[name]).any() for name in frozen if "backbone" in name)


def test_changing_the_state_in_place_leaves_the_kept_round_alone():
    one, two = (
        quick_run(method="user_methods:InPlace", rounds=n, lr_schedule="constant") for n in (1, 2)
    )
    assert two.result["selected_weights_sha256"] == final_hash(one) != final_hash(two)


def test_a_hooks_weights_get_the_models_dtypes():
    assert final_hash(quick_run(method="user_methods:Wide")) == final_hash(
        quick_run(method="fedavg")
    )


@pytest.mark.parametrize(
    ("name", "fault"), [("Forgetful", "The hook `aggregate`"), ("Ragged", "in different shapes")]
)
def test_a_servers_mistake_is_named_and_no_site_is_blamed(name, fault):
    with pytest.raises(RunError, match=fault):
        quick_run(method=f"user_methods:{name}")


def test_a_rate_of_zero_trains_nothing():
    assert not weights_of(quick_run(method="user_methods:Still"))["head.weight"].any()
