"""A whole kind of model in one file. CONTRIBUTING.md takes it as its example.

It is Gaussian naive Bayes on each step's measurements. All that it keeps of a site are counts and
sums, so training site by site gives the same model as pooling.
"""

from dataclasses import asdict, dataclass

import numpy as np
from pydantic import TypeAdapter

from secondsite.learners.base import Trainable
from secondsite.learners.card import Card, stored_card
from secondsite.learners.options import TrainOptions
from secondsite.sites.records.levels import Name
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays
from secondsite.storage.model_file import ModelFile

NAMES = TypeAdapter(list[Name])  # which keeps the two parts of a level


class BayesOptions(TrainOptions):
    kind, model_path = "bayes", "toy_model:NaiveBayes"


@dataclass
class NaiveBayes(Trainable):
    kind = "bayes"
    description = "a naive Bayes model"
    title = "Naive Bayes validation report"
    data_type = Stays

    card: Card
    variables: list[str]
    steps: np.ndarray  # (2,) the number of steps without and with the event
    sums: np.ndarray  # (2, 3, V) for each of those, the sums of 1, x and x² of each variable

    @classmethod
    def new_reader(cls, card, by):
        return StayReader(card.positive, by, card.step, target=card.target)

    @classmethod
    def create(cls, first, card, options, device):
        variables = first.train.measured_variables
        return cls(card, variables, np.zeros(2), np.zeros((2, 3, len(variables))))

    def fit_site(self, visit, checkpoint):
        train = visit.fragment.train
        for label in (0, 1):
            x = train.aligned(self.variables, np.flatnonzero(train.labels == label)).astype(float)
            self.steps[label] += len(x)
            self.sums[label] += np.nansum([np.isfinite(x), x, x**2], axis=1)

    def logits(self, data):
        count, total, squares = self.sums.transpose(1, 0, 2)
        mean = total / count.clip(1)
        variance = (squares - total * mean).sum(0) / count.sum(0) + 1e-9
        x = data.aligned(self.variables, np.arange(len(data.time)))
        ratios = (x - mean.mean(0)) * (mean[1] - mean[0]) / variance
        return np.log(self.steps[1] / self.steps[0]) + np.nansum(ratios, axis=1, keepdims=True)

    def settings(self):
        return {"model": "naive Bayes", "inputs": ", ".join(self.variables)}

    def to_file(self):
        details = {"variables": NAMES.dump_python(self.variables), "card": asdict(self.card)}
        return ModelFile(self.kind, {"steps": self.steps, "sums": self.sums}, details)

    @classmethod
    def from_file(cls, file, device):
        variables, steps, sums = (
            NAMES.validate_python(file.details["variables"]),
            file.tensors["steps"],
            file.tensors["sums"],
        )
        if (steps.shape, sums.shape) != ((2,), (2, 3, len(variables))):
            raise ValueError("its sums do not fit its variables")
        return cls(stored_card(file.details["card"]), variables, steps.copy(), sums.copy())
