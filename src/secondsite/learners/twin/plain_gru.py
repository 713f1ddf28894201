"""A study's baseline: the twin's GRU, trained on the label alone."""

from dataclasses import replace

from secondsite.learners.options import TrainOptions
from secondsite.learners.twin.model import Twin
from secondsite.learners.twin.settings import TwinSettings
from secondsite.metrics.bootstrap import Draws
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import SiteFragment


class PlainGru(Twin):
    """A twin with no world model and no static ensemble, which therefore has no forecasts."""

    @classmethod
    def new_settings(cls, first: SiteFragment[Stays], options: TrainOptions) -> TwinSettings:
        return replace(super().new_settings(first, options), world_model=False, panel=0)

    def study_measures(self, data: Stays, resamples: int, seed: int) -> dict[str, Draws]:
        return {}
