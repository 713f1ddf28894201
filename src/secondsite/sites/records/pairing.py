"""Propose which of two sites' differently named variables are the same."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from secondsite.sites.records.levels import Level
from secondsite.sites.records.profile import FEWEST_COMPARED, Profile
from secondsite.sites.records.units import CONVERSIONS, Conversion

MOST_VARIABLES = 200  # of each site, the most often measured
QUANTILES = np.linspace(0.05, 0.95, 10)
# How far apart the quantiles may be, in spreads, if the names are alike and if they say nothing.
NEAR_BY_NAME, NEAR_BY_VALUES = 1.0, 0.2
SIMILAR_NAMES = 0.75

# Patterns for the usual names of common measurements. The first that fits a name counts.
_CONCEPTS = (
    r"\b(hr|heart ?rate|pulse?|herzfrequenz)\b(?! ?ox)",
    r"\bsbp\b|systol|\bsys\b",
    r"\bdbp\b|diastol|\bdias?\b",
    r"\b(map|mbp)\b|(bp|blood pressure|invasive|systemic) ?mean|mean (bp|arterial)",
    r"\b(rr|resp)\b|respirat(ory rate|ion)",
    r"s[ap]o2|o2 ?sat|oxygen sat",
    r"fio2|inspired o2",
    r"\btemp",
    r"peep",
    r"gluc",
    r"\bcrea|\bs?cr\b",
    r"\bbun\b|urea",
    r"\bna\b|sodium|natrium",
    r"\bk\b|potassium|kalium",
    r"\bcl\b|chlorid",
    r"hco3|bicarb",
    r"\bhg?b\b|ha?emoglobin",
    r"\bhct\b|ha?ematocrit",
    r"\bwbc\b|white blood|leu[kc]o",
    r"\bplt\b|platelet|thrombo[cz]yt",
    r"\blact(ate?)?\b|laktat",
    r"bili",
    r"weight|\bwt\b",
)


@dataclass(frozen=True)
class Pair:
    """A variable of the second site that is probably this one of the first."""

    name: str
    other: str
    conversion: Conversion | None  # what brings the second site's values to the first's
    by_name: bool  # whether the names support it, and not only the values


def likely_pairs(first: Sequence[Profile], second: Sequence[Profile]) -> list[Pair]:
    """Pair each variable at most once, by the best fits. Alike values are enough only where the
    names are not those of two different known measurements."""
    found = []
    theirs = [_Compared.of(profile) for profile in _commonest(first)]
    for variable in map(_Compared.of, _commonest(second)):
        for other in theirs:
            known = variable.concept is not None and other.concept is not None
            if known and variable.concept != other.concept:
                continue
            by_name = known or variable.is_named_like(other)
            distance, conversion = variable.distance_to(other, converting=by_name)
            if distance < (NEAR_BY_NAME if by_name else NEAR_BY_VALUES):
                found.append(
                    (not by_name, distance, Pair(variable.name, other.name, conversion, by_name))
                )
    pairs: list[Pair] = []
    for *_, pair in sorted(found, key=lambda fit: fit[:2]):
        if all(pair.name != taken.name and pair.other != taken.other for taken in pairs):
            pairs.append(pair)
    return pairs


def _commonest(profiles: Sequence[Profile]) -> list[Profile]:
    numbers = (profile for profile in profiles if not isinstance(profile.name, Level))
    usable = (profile for profile in numbers if len(profile.ordered) >= FEWEST_COMPARED)
    return sorted(usable, key=lambda profile: -profile.share_of_steps)[:MOST_VARIABLES]


@dataclass(frozen=True)
class _Compared:
    name: str
    words: str
    concept: int | None
    quantiles: np.ndarray

    @classmethod
    def of(cls, profile: Profile) -> "_Compared":
        words = " ".join(re.findall(r"[^\W_]+", profile.name.casefold()))
        concept = next(
            (at for at, pattern in enumerate(_CONCEPTS) if re.search(pattern, words)), None
        )
        return cls(profile.name, words, concept, np.quantile(profile.ordered, QUANTILES))

    def is_named_like(self, other: "_Compared") -> bool:
        matcher = SequenceMatcher(None, self.words, other.words)
        return matcher.quick_ratio() >= SIMILAR_NAMES and matcher.ratio() >= SIMILAR_NAMES

    def distance_to(
        self, other: "_Compared", *, converting: bool
    ) -> tuple[float, Conversion | None]:
        """Return the mean gap between the quantiles, in units of the other's spread, after the
        conversion that closes it best. Two flags or constants say nothing without their names."""
        spread = other.quantiles.std()
        if not converting and len(np.unique(other.quantiles)) < len(QUANTILES) / 2:
            return np.inf, None
        spread = max(spread, 0.05 * np.abs(other.quantiles).mean() if converting else 0, 1e-9)
        gap = np.abs(self.quantiles - other.quantiles).mean() / spread
        if gap < NEAR_BY_NAME or not converting:
            return gap, None
        each = (c for c in CONVERSIONS if c.suits(self.name) or c.suits(other.name))
        fits = [(np.abs(c(self.quantiles) - other.quantiles).mean() / spread, c) for c in each]
        return min(fits, key=lambda fit: fit[0])
