"""Each built-in method's and server rule's own settings.

They stand apart from the methods so that a key can be listed or checked without importing torch.
"""

from typing import Literal

from pydantic import Field

from fedcausal_app.settings import Options

OPTIONS: dict[str, type[Options]] = {}  # the classes below, by their prefix


class BuiltInOptions(Options):
    """Adds each subclass to `OPTIONS`. `prefix` is the `name` of its method or server rule."""

    def __init_subclass__(cls, prefix: str | None = None) -> None:
        super().__init_subclass__()
        if prefix:  # a user's subclass has none
            OPTIONS[prefix] = cls


class FedCausalOptions(BuiltInOptions, prefix="fedcausal"):
    """The settings that users write as `fedcausal.KEY`."""

    closed_form: bool = Field(True, description="Solve for the head, as round 0 and after tuning.")
    trial_round: bool = Field(True, description="Lower `lr` if a trial round destroys that start.")
    penalty: float | None = Field(
        None,
        ge=1e-3,
        description="Ridge penalty. Unset: 3; 10 before tuning; 0.1 if untrained.",
    )
    weight: float | None = Field(
        None, ge=0, le=1, description="Counterfactuals' share of the loss. Unset: 0.5."
    )
    text: bool = Field(True, description="Mix zero-shot's logits into the start.")
    views: int = Field(2, ge=1, le=64, description="Fixed counterfactuals of each source image.")
    texture: float = Field(0.5, ge=0, le=1, description="As `feduni.texture`.")
    train_generator: bool = Field(True, description="Update the generator, unless frozen.")
    consistency: float = Field(3.0, ge=0, description="Weight of the consistency loss, on pairs.")
    average: bool = Field(True, description="Average a tuned model's weights along the run.")
    compressor: bool = Field(False, description="Mask inactive features.")
    causal: bool = Field(False, description="Predict from the causal module's concept.")
    elbo: float = Field(1.0, ge=0, description="Weight of the causal module's negative ELBO.")
    hidden: int = Field(64, ge=1, description="Hidden units of the compressor and the module.")


class FedUniOptions(BuiltInOptions, prefix="feduni"):
    """The settings that users write as `feduni.KEY`."""

    generator: bool = Field(True, description="Train on counterfactuals (Eq. 14 and 15).")
    generator_form: Literal["per-image", "printed"] = Field(
        "per-image", description="`printed` is the paper's form, which degenerates."
    )
    train_generator: bool = Field(True, description="Update the generator (Eq. 7).")
    texture: float = Field(
        0.5, ge=0, le=1, description="Share of per-image kernels that alter edges, not only colour."
    )
    compressor: bool = Field(True, description="Mask inactive features (Eq. 13).")
    adversarial: bool = Field(True, description="Keep masked-out features informative (Eq. 16).")
    alpha: float = Field(0.1, ge=0, description="α: weight of the generator's norm penalty.")
    beta: float = Field(1.0, ge=0, description="β: weight of the contrastive loss.")
    lambda_: float = Field(0.01, ge=0, description="λ: weight of the compressor's second term.")
    temperature: float = Field(0.1, gt=0, description="τ of the contrastive loss.")


class CauFedCLIPOptions(BuiltInOptions, prefix="caufed-clip"):
    """The settings that users write as `caufed-clip.KEY`."""

    causal: bool = Field(True, description="Infer s, z and c. Off, all three are the features.")
    elbo: float = Field(1.0, ge=0, description="Weight of the negative ELBO (Eq. 7).")
    g_prompt: float = Field(1.0, ge=0, description="Weight of s's loss to the G-prompt (Eq. 3).")
    l_prompt: float = Field(1.0, ge=0, description="Weight of z's loss to the L-prompt (Eq. 3).")
    learn_prompts: bool = Field(True, description="Off, both prompts stay as they start.")
    prompt_lr: float = Field(2e-3, gt=0, description="Learning rate of the context vectors.")
    prompt_step: Literal["round", "epoch"] | None = Field(
        None, description="How often a prompt steps. Unset: `round`, with a longer step."
    )
    damping: bool = Field(True, description="Stay nearer to zero-shot, the better that is.")
    site_axes: int = Field(8, ge=0, le=64, description="Most axes of the site to erase from c.")
    hidden: int = Field(64, ge=1, description="Hidden units of each of the module's networks.")
    scale: float = Field(20.0, gt=0, description="The logit scale, if no text tower gives one.")


class FedProxOptions(BuiltInOptions, prefix="fedprox"):
    """The settings that users write as `fedprox.KEY`."""

    mu: float = Field(0.001, ge=0, description="μ: pull toward the server's weights.")


class MoonOptions(BuiltInOptions, prefix="moon"):
    """The settings that users write as `moon.KEY`."""

    mu: float = Field(1.0, ge=0, description="μ: weight of the contrastive loss.")
    temperature: float = Field(0.5, gt=0, description="τ of the contrastive loss.")
    projection: int = Field(256, ge=0, description="Width of the projection. 0: there is none.")


class FedSROptions(BuiltInOptions, prefix="fedsr"):
    """The settings that users write as `fedsr.KEY`."""

    l2r: float = Field(0.01, ge=0, description="Weight of the representation's length.")
    cmi: float = Field(0.001, ge=0, description="Weight of its KL divergence from its class.")
    width: int | None = Field(None, ge=1, description="Latent size. Unset: the backbone's width.")
    draws: int = Field(20, ge=1, le=1024, description="Samples that a prediction averages over.")


class FedIIROptions(BuiltInOptions, prefix="fediir"):
    """The settings that users write as `fediir.KEY`."""

    gamma: float = Field(1e-3, ge=0, description="γ: weight of the gradient's distance.")
    ema: float = Field(0.95, ge=0, lt=1, description="Share of the old mean gradient that is kept.")


class AdjustmentOptions(BuiltInOptions, prefix="feddg-ga"):
    """The settings that users write as `feddg-ga.KEY`."""

    step: float = Field(0.05, ge=0, description="d: the most that a site's weight rises a round.")


class FedSDROptions(BuiltInOptions, prefix="fedsdr"):
    """The settings that users write as `fedsdr.KEY`."""

    gamma: float = Field(1.0, ge=0, description="γ: weight of the dependence on shortcuts.")
    lambda_: float = Field(1.0, ge=0, description="λ: reward for the environments' disagreement.")
    alpha: float = Field(1.0, ge=0, description="α: the cap on that reward.")


class FedLNOptions(BuiltInOptions, prefix="fedln"):
    """The settings that users write as `fedln.KEY`."""

    temperature: float = Field(0.04, gt=0, description="τ: the logits get the length 1/τ.")


class FOOGDOptions(BuiltInOptions, prefix="foogd"):
    """The settings that users write as `foogd.KEY`."""

    stein: float = Field(0.05, ge=0, description="λ_a: weight of the Stein discrepancy.")
    mmd: float = Field(0.5, ge=0, description="λ_m: weight of the MMD to the score's own samples.")
    hidden: int = Field(1024, ge=1, description="Hidden units of the score network.")


class FedSAMOptions(BuiltInOptions, prefix="fedsam"):
    """The settings that users write as `fedsam.KEY`."""

    rho: float = Field(0.1, ge=0, description="ρ: the distance to the worst weights.")


class MatchingOptions(BuiltInOptions, prefix="fedomg"):
    """The settings that users write as `fedomg.KEY`."""

    kappa: float = Field(0.5, ge=0, description="κ: how far from the mean update, in its lengths.")
    lr: float = Field(1.0, gt=0, description="η: the server's learning rate.")


class Fed3ROptions(BuiltInOptions, prefix="fed3r"):
    """The settings that users write as `fed3r.KEY`."""

    lambda_: float = Field(0.01, gt=0, description="λ: the ridge penalty.")


class PromptFLOptions(BuiltInOptions, prefix="promptfl"):
    """The settings that users write as `promptfl.KEY`."""

    tokens: int = Field(
        16, ge=0, le=48, description="Context vectors, drawn at random. 0: the words of `prompt`."
    )
    words: str | None = Field(None, description="Start the context from these words.")


class FAACLIPOptions(BuiltInOptions, prefix="faa-clip"):
    """The settings that users write as `faa-clip.KEY`."""

    lambda_: float = Field(0.5, ge=0, description="λ: weight of the adversarial loss.")


class TrimmedMeanOptions(BuiltInOptions, prefix="trimmed-mean"):
    """The settings that users write as `trimmed-mean.KEY`."""

    share: float = Field(
        0.2, gt=0, lt=0.5, description="Share cut from each end. At least 1 site, if there are 3."
    )
