"""Train any torch module site by site, under a Fisher anchor and a confidence penalty."""

from secondsite.training.fisher import Anchor, signed_fisher
from secondsite.training.fit import Recipe
from secondsite.training.loop import Fragment, Journey, Visit, tour
from secondsite.training.objective import Terms, confidence_penalty
from secondsite.training.samples import Samples, TensorSamples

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
