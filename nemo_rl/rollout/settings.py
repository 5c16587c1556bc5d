"""The `generation.*` and `rollout.*` settings."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.settings import NamedFunction, Settings, listed


class DecodingSettings(Settings):
    max_new_tokens: PositiveInt = 2048
    """The most tokens in a completion, including any tool results.

    The default is lowered to half of the model's context, or of `data.max_length`, if that is less.
    """
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. 0 is greedy decoding, which only evaluation may use."""
    top_k: NonNegativeInt | None = None
    """If it is set, each token is sampled from that many likeliest ones. 0 or `null` turns it off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each token is sampled from the likeliest ones that make up this probability, after top-k."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()
    """Strings that end a completion. Their tokens are trained; the output text ends before them."""
    eos_ids: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(listed)] = ()
    """Token ids that end a completion, besides the model's own."""
    skip_special_tokens: bool = False
    """Whether special tokens are removed from a completion's text. The token that ends it always is."""
    max_cache_tokens: PositiveInt | None = None
    """The most tokens in each replica's KV cache.

    By default the cache takes the idle gradient buffer, and also a GPU's free memory or 2 GiB on a CPU.
    """


class GenerationSettings(DecodingSettings):
    eval: DecodingSettings = DecodingSettings()

    def within(self, max_length: int) -> Self:
        """With a default length that leaves half of a row for its prompt."""
        if "max_new_tokens" in self.model_fields_set:
            return self
        return self.model_copy(update={"max_new_tokens": max(1, min(self.max_new_tokens, max_length // 2))})

    @property
    def evaluation(self) -> DecodingSettings:
        """These settings, with those that were given under `eval` in their place."""
        return DecodingSettings(**self.model_dump(exclude={"eval"}) | self.eval.model_dump(exclude_unset=True))


class RolloutSettings(Settings):
    tools: Annotated[tuple[NamedFunction, ...], BeforeValidator(listed)] = ()
    """The functions that the model may call, as `file.py:name`. The name may also be that of a list of functions."""
    environment: NamedFunction | None = None
    """A class, as `file.py:Class`. Each episode gets an instance, whose public methods are tools."""
    max_turns: PositiveInt = 16
    """The most turns that the model takes in an episode. Calls in the last one are not run."""
    timeout: PositiveFloat = 60
    """The seconds that one call of a tool or an environment may take. After that the model gets an error message."""
    max_result_characters: PositiveInt = 16_000
    """The longest result of a call that the model is shown whole. A longer one loses its middle."""
    concurrency: PositiveInt = 256
    """The most episodes whose calls a rank runs at once, each on its own thread."""
    max_staleness: NonNegativeInt = 0
    """The most steps that may pass between starting an episode and training on it.

    0 is on-policy. A higher value keeps the decode batch full, since a step need not wait for its slowest completions.
    """
    log_groups: NonNegativeInt = 2
    """How many groups of each step are written to `rollouts/` in the run folder, for the report."""
