"""The combined models of a study's plan, as they are kept and saved."""

from typing import ClassVar, TypeAlias

from fedquantile.data.study import Study
from fedquantile.errors import InputError, NotIdentifiedError, quoted
from fedquantile.notes import Note, by_model
from fedquantile.quantile.model import ModelState, Release
from fedquantile.release.message import Message, require


class PlanState(Message, frozen=True, kw_only=True):
    """Everything that a `FederatedQuantileRegressor` knows once fitted to a study with models."""

    KIND: ClassVar[str] = "quantile-plan"

    models: tuple[ModelState, ...]
    refusals: dict[str, str]  # the models that could not be fitted, with the reason
    releases: tuple[Release, ...]
    left_out: dict[str, str]  # sites that took no part in any model, with the reason
    own_notes: tuple[Note, ...]  # those that are not of one model

    def __post_init__(self) -> None:
        names = [*(model.name for model in self.models), *self.refusals]
        require(bool(self.models) and all(names), "there is no model, or one has no name")
        require(len(set(names)) == len(names), "a model is listed twice")

    @property
    def study(self) -> Study | None:
        return self.models[0].study

    @property
    def notes(self) -> tuple[Note, ...]:
        refused = {
            name: [Note(f"It is not fitted. {reason}", "InferenceWarning")]
            for name, reason in self.refusals.items()
        }
        fitted = {model.name: model.notes for model in self.models}
        return (*by_model(refused | fitted), *self.own_notes)

    def model(self, name: object) -> ModelState:
        """The model of this name."""
        by_name = {model.name: model for model in self.models}
        if isinstance(name, str) and name in self.refusals:
            raise NotIdentifiedError(f"Model {name!r} is not fitted. {self.refusals[name]}")
        if not isinstance(name, str) or name not in by_name:
            raise InputError(f"There is no model {name!r}. The models are {quoted(by_name, 50)}.")
        return by_name[name]


CombinedState: TypeAlias = ModelState | PlanState


def models_in(state: CombinedState) -> tuple[ModelState, ...]:
    """A plan's models, or the one model."""
    return state.models if isinstance(state, PlanState) else (state,)
