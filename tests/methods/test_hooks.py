import numpy as np
import pytest
from support import final_hash, quick_run, rounds_of

import fedcausal_app
from fedcausal_app import InputError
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
