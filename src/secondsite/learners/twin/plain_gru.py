"""A study's baseline: the twin's GRU, trained on the label alone."""

from dataclasses import replace

from secondsite.learners.options import TwinOptions
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.settings import TwinSettings
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import SiteFragment


class PlainGru(TwinModel):
    """A twin with no world model and no static ensemble, which therefore has no forecasts."""

    @classmethod
    def new_settings(cls, first: SiteFragment[Stays], options: TwinOptions) -> TwinSettings:
        return replace(super().new_settings(first, options), world_model=False, panel=0)
