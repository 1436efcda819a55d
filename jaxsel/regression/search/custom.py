"""The extension point for user-defined searches."""

from abc import abstractmethod
from collections.abc import Callable

import equinox as eqx
import numpy as np

from jaxsel._core.errors import InputError
from jaxsel.regression.space import ModelSpace

Scorer = Callable[[np.ndarray], np.ndarray]
"""Maps a models x terms mask to the score of each model."""


class Search(eqx.Module):
    """Base class of user-defined searches. Implement `__call__`, and pass an instance as `search=`."""

    @abstractmethod
    def __call__(self, space: ModelSpace, score: Scorer) -> np.ndarray:
        """Propose models. The proposal with the lowest score is selected.

        Args:
            space: The terms, and the constraints that define a valid model.
            score: Fits and scores each row of a models x terms mask. An invalid model scores infinity.

        Returns:
            A term mask for one model, or a models x terms mask for several.
        """


def run_custom_search(search: Search, space: ModelSpace, score: Scorer) -> np.ndarray:
    """Run a user-defined search and return its unique valid proposals."""
    name = type(search).__name__

    def validate_masks(masks: np.ndarray) -> np.ndarray:
        models = np.atleast_2d(masks)
        if models.dtype != bool or models.shape[1:] != space.widths.shape:
            raise InputError(
                f"{name} must return models as boolean masks of {len(space.widths)} terms, "
                f"not an array of {models.dtype} with shape {np.shape(masks)}."
            )
        return models

    def score_allowed(masks: np.ndarray) -> np.ndarray:
        models = validate_masks(masks)
        scores = np.full(len(models), np.inf)
        if (allowed := space.allows(models)).any():
            scores[allowed] = score(models[allowed])
        return scores

    models = np.unique(validate_masks(search(space, score_allowed)), axis=0)
    if not (allowed := space.allows(models)).any():
        raise InputError(
            f"{name} proposed no model that force_in, force_out, max_size and hierarchy allow. "
            "Check proposals with space.allows(models)."
        )
    return models[allowed]
