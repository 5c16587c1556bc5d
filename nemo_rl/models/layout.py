"""How a model and its work are divided among ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The ranks are tensor x pipeline x context x data. Expert ranks are taken from the context and data ranks."""

    tensor: int = 1
    pipeline: int = 1
    sequence: bool = False
    context: int = 1
    expert: int = 1
    virtual_pipeline: int = 1

    @property
    def model_ranks(self) -> int:
        """Those of one copy of the dense weights, which decodes as one replica."""
        return self.tensor * self.pipeline

    @property
    def chunks(self) -> int:
        """The parts that the layers are cut into."""
        return self.pipeline * self.virtual_pipeline

    def describe(self, ranks: int) -> str:
        chunks = f" in {self.chunks} chunks" * (self.virtual_pipeline > 1)
        context = f" x context {self.context}" * (self.context > 1)
        experts = f", experts over {self.expert}" * (self.expert > 1)
        data = ranks // (self.model_ranks * self.context)
        return f"tensor {self.tensor} x pipeline {self.pipeline}{chunks}{context} x data {data}{experts}"

    def overrides(self) -> str:
        others = {name: getattr(self, name) for name in ("context", "expert", "virtual_pipeline")}
        given = {"tensor": self.tensor, "pipeline": self.pipeline} | ({"sequence": "true"} if self.sequence else {})
        given |= {name: size for name, size in others.items() if size > 1}
        return " ".join(f"parallel.{name}={value}" for name, value in given.items())
