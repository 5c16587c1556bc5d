"""Each algorithm's settings. They stand apart from it so that a mistake is found before Lightning has loaded."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nemo_rl.settings import Fraction, Location, Settings

Smoothing = Annotated[float, Field(ge=0, lt=0.5)]


class RewardModelSettings(Settings):
    center_weight: NonNegativeFloat = 0.0
    """The weight of a penalty that pulls the mean of the scores towards zero."""
    label_smoothing: Smoothing = 0.0
    """The probability that a pair's label is wrong."""


class IPOSettings(Settings):
    beta: PositiveFloat = 0.1
    """The strength of the pull towards the starting model. The larger it is, the nearer the policy stays."""


class DPOSettings(IPOSettings):
    label_smoothing: Smoothing = 0.0
    """The probability that a pair's label is wrong."""


class CPOSettings(Settings):
    beta: PositiveFloat = 0.1
    """The factor that turns a completion's log-probability into its implicit reward."""
    margin: NonNegativeFloat = 0.0
    """The lead in implicit reward that a chosen completion should have over the rejected one."""
    nll_weight: NonNegativeFloat = 1.0
    """The weight of the cross-entropy on the chosen completions."""
    label_smoothing: Smoothing = 0.0
    """The probability that a pair's label is wrong."""


class SimPOSettings(CPOSettings):
    beta: PositiveFloat = 2.0
    margin: NonNegativeFloat = 1.0
    nll_weight: NonNegativeFloat = 0.0


class ORPOSettings(Settings):
    beta: NonNegativeFloat = 0.1
    """The weight of the odds-ratio term, beside the cross-entropy on the chosen completions."""


class KTOSettings(Settings):
    beta: PositiveFloat = 0.1
    """The strength of the pull towards the starting model. The larger it is, the nearer the policy stays."""
    desirable_weight: PositiveFloat = 1.0
    """The weight in the loss of the rows that are labelled good.

    The paper advises that their total weight be 1 to 1.33 times that of the bad rows.
    """
    undesirable_weight: PositiveFloat = 1.0
    """The weight in the loss of the rows that are labelled bad."""


class GKDSettings(Settings):
    teacher: Location
    """The model to distil from. It needs the student's tokenizer, and may be of any family and size."""
    beta: Fraction = 0.5
    """Where the divergence lies between forward KL (0), which covers all the teacher says, and reverse KL (1)."""
    student_share: Fraction = 0.5
    """The probability that a step trains on the student's own completions. At 1, prompts are enough."""
    temperature: PositiveFloat = 1.0
    """The temperature of the teacher's and the student's distributions in the divergence."""


def _by_head(tied: Any, full: Any) -> Any:
    """A default that follows `algorithm.q_head`. Those of the full head are the ones that trlx has."""
    return Field(default_factory=lambda settings: full if settings.get("q_head") == "full" else tied)


class ILQLSettings(Settings):
    q_head: Literal["tied", "full"] = "tied"
    """`tied` computes Q from the model's output embeddings. `full` is the paper's head, with weights for each token."""
    beta: float | Literal["auto"] = "auto"
    """The strength of steering. `auto` is the strength that spends `algorithm.kl_budget`. Training ignores it."""
    kl_budget: PositiveFloat | None = None
    """How far `beta=auto` steers from the model, as a KL in nats a token. By default 0.15, or less for long rows."""
    expectile: Annotated[float, Field(gt=0, lt=1)] = _by_head(0.9, 0.7)
    """The expectile that V learns. At 0.5, V values the data's own policy; nearer 1, its best actions."""
    gamma: Fraction = _by_head(1.0, 0.99)
    """The discount for each token. Below 1, a good completion is worth more the sooner it ends."""
    td_lambda: Fraction | Literal["auto"] = _by_head("auto", 0.0)
    """Lambda of the returns that Q learns: 0 is one step, and 1 the row's rewards. `auto` is 1 - 1 / its tokens."""
    cql_weight: NonNegativeFloat = _by_head(0.0, 0.1)
    """The weight of the conservative Q-learning term, which costs each Q head a matmul with the vocabulary."""
    awac_weight: NonNegativeFloat = 1.0
    """The weight of the language model's cross-entropy."""
    awac_beta: NonNegativeFloat = 0.0
    """How much that cross-entropy favours tokens with a high advantage. At 0 the model imitates all the data."""
    q_heads: Annotated[int, Field(ge=1, le=2)] = _by_head(1, 2)
    """The number of Q heads, 1 or 2."""
    head_width: PositiveInt | None = _by_head(256, None)
    """The width of each head's hidden layer. `null` is twice the model's hidden size."""
    head_lr: NonNegativeFloat | Literal["auto"] | None = _by_head("auto", None)
    """The heads' learning rate. `auto` is 0.75 / the hidden size, and at most 0.001. `null` is `optim.lr`."""
    target_rate: Fraction = _by_head(0.05, 0.001)
    """The fraction of the way to its Q head that a target head moves at a time."""
    target_every: PositiveInt = _by_head(1, 5)
    """The number of steps between moves of the target heads."""
    target_warmup: bool = _by_head(True, False)
    """Whether the n-th move goes at least 1 / n of the way, so that the targets follow closely at first."""


class OnlineSettings(Settings):
    group_size: PositiveInt = 1
    """The number of completions that are sampled for each prompt."""
    minibatches: PositiveInt = 1
    """The number of minibatches that a step's rollouts are split into. Each is one optimizer update."""
    epochs: PositiveInt = 1
    """The number of training passes over a step's rollouts."""


class PolicyGradientSettings(OnlineSettings):
    clip: PositiveFloat = 0.2
    """How far the ratio of a token's new probability to its old one may move from 1 before it is clipped."""
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """The cap on a token's importance weight, its probability in training over that in sampling.

    `null` weights none.
    """


class PPOSettings(PolicyGradientSettings):
    minibatches: PositiveInt = 4
    epochs: PositiveInt = 4
    value_clip: PositiveFloat = 0.2
    """How far a token's new value may move from its old one before the value loss is clipped."""
    value_weight: NonNegativeFloat = 1.0
    """The weight of the value loss, beside the policy loss."""
    entropy_weight: NonNegativeFloat = 0.0
    """The weight of an entropy bonus in the loss."""
    gamma: Fraction = 1.0
    """The discount factor for each token."""
    gae_lambda: Fraction = 0.95
    """The lambda of generalized advantage estimation (GAE)."""
    whiten: bool = True
    """Whether advantages are normalized to zero mean and unit variance over the whole step."""
    kl_weight: NonNegativeFloat = 0.05
    """The weight of the KL penalty in each token's reward. At 0, no reference model is kept or run."""
    kl_target: PositiveFloat | None = None
    """A target for `rollout/kl`. If it is set, the KL weight adapts to reach it."""
    kl_horizon: PositiveInt = 10_000
    """The number of completions over which the KL weight adapts to `algorithm.kl_target`."""
    center_rewards: bool = True
    """Whether the mean of all rewards so far is subtracted, so that adding a constant to the reward changes nothing."""
    scale_rewards: bool = False
    """Whether rewards are divided by the standard deviation of all rewards so far."""
    reward_clip: PositiveFloat | None = None
    """The largest size that a reward may have after centring and scaling."""
    critic: Literal["shared", "separate"] = "shared"
    """Where values come from: a head on the policy (`shared`), or a second copy of the model (`separate`)."""
    head_width: PositiveInt | None = None
    """The width of the value head's hidden layer. By default it is twice the model's hidden size."""
    head_lr: NonNegativeFloat | Literal["auto"] | None = "auto"
    """The value head's learning rate. `auto` is `optim.lr`, and at least 3e-5. `null` is `optim.lr`."""


class GRPOSettings(PolicyGradientSettings):
    group_size: Annotated[int, Field(ge=2)] = 8
    clip_high: PositiveFloat | None = None
    """How far the probability ratio may rise above 1 before it is clipped. `null` is `algorithm.clip`."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of the KL from the starting model in the loss. At 0, no reference model is kept or run."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """What advantages are divided by: the standard deviation of the `group`'s rewards or the `batch`'s, or `none`."""
    mask_truncated: bool = False
    """Whether completions that reach the length limit are left out of the loss.

    They still count in their group's mean.
    """


class UnscaledSettings(GRPOSettings):
    scale_rewards: Literal["group", "batch", "none"] = "none"


class DAPOSettings(GRPOSettings):
    clip_high: PositiveFloat | None = 0.28
    sampling_attempts: PositiveInt = 10
    """The most times that DAPO samples in a step to replace groups with equal rewards. It then trains what it has."""
    overlong_tokens: PositiveInt | None = None
    """DAPO's length penalty starts this many tokens before `generation.max_new_tokens`. By default a fifth of that."""
    overlong_penalty: NonNegativeFloat = 1.0
    """The reward that a completion loses under DAPO at the length limit. 0 turns the penalty off."""


class GSPOSettings(GRPOSettings):
    clip: PositiveFloat = 3e-4
    clip_high: PositiveFloat | None = 4e-4


class CISPOSettings(GRPOSettings):
    clip: PositiveFloat = 1.0
    clip_high: PositiveFloat | None = 4.0


class RFTSettings(OnlineSettings):
    group_size: Annotated[int, Field(ge=2)] = 8
    keep: PositiveInt = 1
    """How many of each group's best completions are trained on."""


BY_CLASS: dict[str, type[Settings]] = {
    "ILQL": ILQLSettings,
    "PPO": PPOSettings,
    "GRPO": GRPOSettings,
    "RLOO": UnscaledSettings,
    "DAPO": DAPOSettings,
    "DrGRPO": UnscaledSettings,
    "GSPO": GSPOSettings,
    "CISPO": CISPOSettings,
    "RFT": RFTSettings,
    "SFT": Settings,
    "Reward": RewardModelSettings,
    "DPO": DPOSettings,
    "IPO": IPOSettings,
    "CPO": CPOSettings,
    "SimPO": SimPOSettings,
    "ORPO": ORPOSettings,
    "KTO": KTOSettings,
    "GKD": GKDSettings,
}
ALGORITHMS = {"dr_grpo" if name == "DrGRPO" else name.lower(): name for name in BY_CLASS}
"""From the name on the command line to the class's."""


def command_name(algorithm: str) -> str:
    """The name on the command line for that of a class. Any other name is only put in lower case."""
    return next((name for name, kind in ALGORITHMS.items() if kind == algorithm), algorithm.lower())
