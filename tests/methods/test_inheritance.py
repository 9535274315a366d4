"""A subclass inherits a method's traits and defaults, but no promise about replaced code."""

import numpy as np
import pytest
import user_methods
from support import quick_run

from fedcausal_app import InputError, RunError
from fedcausal_app.common.arrays import sha256
from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.methods import registry
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.options import OPTIONS, FedProxOptions
from fedcausal_app.planning.resolve import resolve
from fedcausal_app.privacy import noise
from fedcausal_app.strategies import SiteStrategy

CHILD = "user_methods:Child"
FROZEN_DP = {"data": "images", "frozen": True, "dp.epsilon": 8}
# Each method on the backbone that it has by default, and two of them on the other kind too.
CASES = [(name, registry.load(name).backbone_family != "trained") for name in registry.METHODS]
CASES += [("fedavg", True), ("fedcausal", False)]


@pytest.fixture
def derive(monkeypatch):
    """Makes `CHILD` a subclass of a built-in method."""

    def derive(name, /, *mixins, **members):
        child = type("Child", (registry.load(name), *mixins), members)
        monkeypatch.setattr(user_methods, "Child", child, raising=False)

    return derive


def settings_of(**flags):
    return resolve(flags | {"out": "run"}).to_flat() | {"method": None}


def unit_of(**flags):
    return registry.create(resolve(FROZEN_DP | flags)).settings.dp.unit


@pytest.mark.parametrize("name", registry.METHODS)
def test_an_empty_subclass_gets_the_same_settings(name, derive):
    derive(name)
    for data in ("images", "cfmnist", "colored-digits"):
        for flags in ({}, {"preset": "cpu"}, {"preset": "paper"}, {"predict-views": 2}):
            expected = settings_of(method=name, data=data, **flags)
            assert settings_of(method=CHILD, data=data, **flags) == expected


@pytest.mark.parametrize("dp", [{}, {"epsilon": 40}], ids=["plain", "dp"])
@pytest.mark.parametrize(("name", "frozen"), CASES)
def test_an_empty_subclass_gives_the_same_weights_or_refusal(
    name, frozen, dp, derive, domains, clip, monkeypatch
):
    flags = {"data": domains, "domains": "grey,yellow", "profile": "cpu", "dp": dp}
    flags |= {"rounds": 1, "local_steps": 1, "batch_size": 8}
    if frozen:
        flags |= {"backbone": f"open_clip:local-dir:{clip}", "frozen": True}
    else:
        flags |= {"backbone": "mlp", "image_size": 8}

    def outcome(method):
        monkeypatch.setattr(noise, "gaussian", np.random.default_rng(0).standard_normal)
        try:
            strategy = SiteStrategy(method=method, **flags)
        except InputError as error:
            if not dp:
                raise
            return str(error).replace(method, name)
        grid = InlineGrid()
        strategy.start(grid, strategy.connect(grid))
        return strategy.settings.dp, sha256(strategy.history.state.weights)

    derive(name)
    assert outcome(CHILD) == outcome(name)


def test_defaults_follow_a_new_name(derive):
    derive("promptfl", name="mine")
    assert registry.create(resolve({"method": CHILD})).options.tokens == 0


@pytest.mark.parametrize(
    "hook", ["build_model", "start", "loss", "adjust_gradients", "step", "finish", "answer"]
)
@pytest.mark.parametrize("name", ["fedavg", "fedcausal"])
def test_the_per_image_form_does_not_replace_a_childs_own_code(name, hook, derive):
    derive(name, check_settings=lambda self: None)
    assert unit_of(method=CHILD) == "image"
    derive(name, **{hook: getattr(FedAvg, hook)})
    assert unit_of(method=CHILD) == "site"
    with pytest.raises(InputError, match=r"dp\.unit=site"):
        unit_of(method=CHILD, dp={"unit": "image"})
    derive(name, has_per_image_form=True, **{hook: getattr(FedAvg, hook)})
    assert unit_of(method=CHILD) == "image"


@pytest.mark.parametrize("hook", ["begin", "prepare", "aggregate"])
def test_a_server_hook_of_its_own_needs_its_own_promise(hook, derive):
    flags, own = {"method": CHILD, "secure-aggregation": True}, {hook: getattr(FedAvg, hook)}
    for mixins, members in (([], own), ([type("Mixin", (FedAvg,), own)], {})):
        derive("scaffold", *mixins, **members)
        with pytest.raises(InputError, match="sums_suffice = True"):
            registry.create(resolve(flags))
        derive("scaffold", *mixins, **members, sums_suffice=True)
        assert registry.create(resolve(flags)).name == "scaffold"


def test_an_annotation_names_the_options_as_the_attribute_does(derive):
    flags = {"method": CHILD, "brake.keep": 0.5}
    derive("fedavg", name="brake", __annotations__={"options": user_methods.BrakeOptions})
    assert registry.create(resolve(flags)).options.keep == 0.5


def test_a_users_options_may_extend_built_in_ones(derive):
    class MoreOptions(FedProxOptions):
        more: int = 1

    derive("fedprox", options_type=MoreOptions)
    options = registry.create(resolve({"method": CHILD, "fedprox.more": 2})).options
    assert (options.mu, options.more) == (0.001, 2)
    assert OPTIONS["fedprox"] is FedProxOptions


@pytest.mark.parametrize(
    "hook", ["build_model", "begin", "prepare", "loss", "step", "finish", "aggregate", "choices"]
)
def test_a_hook_that_returns_nothing_is_named(hook, derive):
    def forgetful(self, *arguments):
        pass

    forgetful.__qualname__ = f"Child.{hook}"
    derive("fedavg", **{hook: forgetful})
    with pytest.raises(RunError, match=f"Child.{hook} returned nothing"):
        quick_run(method=CHILD)
