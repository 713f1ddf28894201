"""Train any torch module site by site, under a Fisher anchor and a confidence penalty."""

from secondsite.training.confidence import confidence_penalty
from secondsite.training.fisher import Anchor, signed_fisher
from secondsite.training.loop import Fragment, Journey, Visit, tour
from secondsite.training.objective import Samples, TensorSamples, Terms
from secondsite.training.recipe import Recipe

__all__ = [
    "Anchor",
    "Fragment",
    "Journey",
    "Recipe",
    "Samples",
    "TensorSamples",
    "Terms",
    "Visit",
    "confidence_penalty",
    "signed_fisher",
    "tour",
]
