"""The pool's InferenceObjectives and InferenceModelRewrites, as routing needs them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple


class RewriteRule(NamedTuple):
    resource: str  # the name of the InferenceModelRewrite that holds it
    targets: tuple[str, ...]
    weights: tuple[int, ...]

    def draw(self, random: Random) -> str:
        return random.choices(self.targets, self.weights)[0]


@dataclass(slots=True)
class Catalog:
    """Discovery replaces the fields as the cluster changes, with precedence already settled."""

    priorities: Mapping[str, int] = field(default_factory=dict)  # by objective name
    exact_rewrites: Mapping[str, RewriteRule] = field(default_factory=dict)  # by the client's model name
    catch_all_rewrite: RewriteRule | None = None

    def rewrite_for(self, model: str) -> RewriteRule | None:
        return self.exact_rewrites.get(model, self.catch_all_rewrite)
