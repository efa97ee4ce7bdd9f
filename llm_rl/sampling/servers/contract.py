"""The names, routes and status codes that a trainer and a server share, and the check that they match."""

from dataclasses import dataclass

TOKEN_VARIABLE = "LLM_RL_SAMPLER_KEY"
OFFER_VARIABLE = "LLM_RL_SAMPLER_OFFER"
SESSION_HEADER = "x-llm-rl-session"
CLAIM_ROUTE, RELEASE_ROUTE = "/llm-rl/claim", "/llm-rl/release"
MODEL_NAME = "policy"
DEFAULT_PORT = 8000

# HTTP status codes
NOT_CLAIMED = 409
HELD_BY_ANOTHER = 423


@dataclass(frozen=True)
class Offer:
    """The settings that a server was started with. It sends them to a trainer that claims it."""

    model: str
    revision: str | None
    """The commit of a hub model."""
    dtype: str
    lora_rank: int
    """0 for full tuning."""
    transfer: str
    max_tokens: int
    workers: int
    has_tokenizer: bool
    """Whether the server can search for stop strings."""

    def shortfall(self, needed: "Offer") -> str | None:
        """Returns why this server does not suit a run that has the `needed` settings, or None if it does."""
        if needed.has_tokenizer and not self.has_tokenizer:
            return "it was started without sampling.stop, so it cannot search for stop strings"
        if self.max_tokens < needed.max_tokens:
            return f"it takes {self.max_tokens} tokens, and the run needs {needed.max_tokens}"
        settings = {
            "model": "model.name",
            "revision": "revision of the model",
            "dtype": "model.dtype",
            "lora_rank": "model.lora.rank",
        }
        if needed.transfer == "nccl":
            settings["transfer"] = "sampling.transfer"
        for field, key in settings.items():
            if getattr(self, field) != getattr(needed, field):
                return f"its {key} is {getattr(self, field) or None}, and the run's is {getattr(needed, field) or None}"
        return None
