"""The Trainer's handle on one frozen encoder."""

from dataclasses import asdict, replace
from dataclasses import fields as dataclass_fields
from typing import Any

import torch

from launcher import errors
from launcher.train.frozen import Frozen
from launcher.train.precision import HALF
from launcher.train.tuning.batches import Fields
from launcher.train.tuning.recipe import Recipe
from launcher.train.tuning.runner import Runner
from launcher.train.tuning.search import Search

CHOICES_VERSION = 1


class TunedEncoder:
    """Maps a batch's fields to one encoder's features on `device`, the fastest way that agrees with `frozen`.

    It tunes itself at its first call, unless it is given the `choices` of an earlier one. It uses no
    collectives, lets out-of-memory errors through, and leaves `frozen` and the random state as they were.
    """

    def __init__(
        self,
        frozen: Frozen,
        device: torch.device | str,
        precision: str,
        choices: dict[str, Any] | None = None,
    ) -> None:
        if precision != "full" and precision not in HALF:
            raise errors.LaunchError(
                f'There is no precision "{precision}".', errors.choices(str(precision), ["full", *HALF])
            )
        self.frozen = frozen
        self.device = torch.empty(0, device=device).device  # "cuda" gets its index
        self.precision = precision
        self._recipe: Recipe | None = None
        self._runner: Runner | None = None
        self.choices = choices

    @property
    def choices(self) -> dict[str, Any] | None:
        """What was chosen, as JSON can hold it. Choices made for another setting are dropped when set."""
        if self._recipe is None:
            return None
        return {**self._setting(), **asdict(self._recipe), "shape": list(self._recipe.shape)}

    @choices.setter
    def choices(self, choices: dict[str, Any] | None) -> None:
        recipe = None
        if choices and self._setting().items() <= choices.items():
            values = {field.name: choices[field.name] for field in dataclass_fields(Recipe)}
            recipe = replace(Recipe(**values), shape=tuple(choices["shape"]))
        if recipe != self._recipe:
            self._recipe, self._runner = recipe, None

    @torch.no_grad()
    def tune(self, fields: Fields) -> None:
        """Choose on this batch, unless the choices are made."""
        if self._recipe is None:
            self._runner = Search(self.frozen, self.device, self.precision, self._own(fields)).best()
            self._recipe = self._runner.recipe

    def describe(self) -> str:
        return self._recipe.describe() if self._recipe else "not tuned yet"

    @torch.no_grad()
    def __call__(self, fields: Fields) -> torch.Tensor:
        self.tune(fields)
        if self._runner is None:
            assert self._recipe
            self._runner = Runner(self.frozen, self.device, self._recipe)
        return self._runner(self._own(fields))

    def _own(self, batch: Fields) -> Fields:
        own = {key: batch[key] for key in self.frozen.fields if key in batch}
        return own if len(own) == len(self.frozen.fields) else batch  # Frozen will name what is missing

    def _setting(self) -> dict[str, Any]:
        """Another torch may lack a kernel that this one passed."""
        return {
            "version": CHOICES_VERSION,
            "torch": str(torch.__version__),
            "device": self.device.type,
            "precision": self.precision,
        }
