"""A study's baseline: the twin's GRU, trained on the label alone."""

from dataclasses import replace

from secondsite.data.site import SiteFragment
from secondsite.data.stays.stays import Stays
from secondsite.evidence.bootstrap import Draws
from secondsite.models.options import TrainOptions
from secondsite.models.twin.model import Twin
from secondsite.models.twin.settings import TwinSettings


class PlainGru(Twin):
    """A twin with no world model and no static ensemble, which therefore has no forecasts."""

    @classmethod
    def new_settings(cls, first: SiteFragment[Stays], options: TrainOptions) -> TwinSettings:
        return replace(super().new_settings(first, options), world_model=False, panel=0)

    def study_measures(self, data: Stays, resamples: int, seed: int) -> dict[str, Draws]:
        return {}
