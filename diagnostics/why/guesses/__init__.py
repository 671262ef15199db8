"""The names, numbers and answers in a reply that the model was not sure of. docs/guesses.md describes the method."""

from tokenglass.diagnostics.why.guesses.examination import CannotTell, LocalModel, examine
from tokenglass.diagnostics.why.guesses.guess import Guess, ReferenceResult, Rival

__all__ = ["CannotTell", "Guess", "LocalModel", "ReferenceResult", "Rival", "examine"]
