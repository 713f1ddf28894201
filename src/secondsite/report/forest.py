"""Forest plots: each site's estimate, their average, and the range for a new site."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from secondsite.disclosure import WITHHELD
from secondsite.metrics.censoring import FEW_REMAIN
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import Pooled
from secondsite.metrics.publishing import HIDDEN
from secondsite.metrics.validation import MOST_APART, EvaluatedSite, Validation, by_size
from secondsite.report.canvas import GUIDE, draw, label
from secondsite.report.figures import BLUE, RED, whiskers
from secondsite.report.page import MOST_SITE_ROWS, Figure
from secondsite.report.words import count_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


GREY = "#505c6a"
PERFECT = {"observed_expected": 1.0, "intercept": 0.0, "slope": 1.0, "net_benefit": 0.0}
# An axis stays within these limits, unless most of the sites lie beyond them.
_USUAL = {"observed_expected": (0.1, 10.0), "intercept": (-3.0, 3.0), "slope": (-0.5, 3.0)}
_RATIO_TICKS = ((0.8, 1, 1.25), (0.5, 1, 2), (0.25, 1, 4), (0.1, 1, 10))
LARGEST = 20  # of more sites than a page lists, this many get a row each
SHARED_ROWS = 6  # and the others share this many
TEXT_SIZE = 7.5


def forest_sites(validation: Validation) -> list[EvaluatedSite]:
    """Return the sites of a forest plot. Of very many, only those with an estimate are in it."""
    sites = validation.assessed
    if len(sites) > MOST_SITE_ROWS:
        sites = [site for site in sites if site.evidence.measures["auroc"].value is not None]
        sites = list(dict.fromkeys([*sites, *validation.ending_early]))
    if len(validation.assessed) > MOST_APART:
        return by_size(sites)
    return [site for site in validation.shown if site.internal and site not in sites] + sites


def forest(validation: Validation, name: str, keys: Sequence[str]) -> Figure:
    """Draw a panel for each measure, with each row's counts and estimates as text beside it."""
    sites = forest_sites(validation)
    named = sites if len(sites) <= MOST_SITE_ROWS else sites[:LARGEST]
    others = len(sites) - len(named)
    filled = len(named) + SHARED_ROWS * bool(others)
    found = {k: p for k in keys if (p := validation.across.get(k)) and p.value is not None}
    below = [filled + 0.5, filled + 1.5] if found else []
    last = max([0, filled - 1, *below])
    entered = {key: validation.pooled_sites(key, _outcome(validation)) for key in found}
    marks = {
        key: [
            (_estimate(validation, site, key), key not in found or site.name in entered[key])
            for site in sites
        ]
        for key in keys
    }

    def plot(*panels: "Axes") -> None:
        for axes, key in zip(panels, keys, strict=True):
            own, shared = marks[key][: len(named)], marks[key][len(named) :]
            shared = [mark for mark in shared if mark[0].value is not None]
            shared.sort(key=lambda mark: mark[0].value or 0)
            rows = np.r_[np.arange(len(own)), np.linspace(len(own), filled - 1, len(shared))]
            _draw_sites(axes, key, own + shared, rows, len(named), found.get(key))
            texts = {at: _text(estimate, key) for at, (estimate, _) in enumerate(own)}
            _write(axes, texts, 1, 4)
            title = MEASURES[key].name
            if pooled := found.get(key):
                _draw_pooled(axes, pooled, *below)
                ends = _text(pooled.mean, key), _text(pooled.prediction, key).partition(" ")[2]
                _write(axes, dict(zip(below, ends, strict=True)), 1, 4, bold=True)
                axes.set_xlabel(f"{pooled.sites:,} sites pooled", size=TEXT_SIZE)
            axes.set_title(title, loc="left", size=TEXT_SIZE + 1, weight="bold")
            axes.set(ylim=(last + 0.7, -0.7), yticks=[])
            axes.tick_params(labelsize=TEXT_SIZE)
            axes.spines["left"].set_visible(False)
        counts = dict(enumerate(_counts(site, validation) for site in named))
        names: dict[float, str] = dict(enumerate(_row_name(site, validation) for site in named))
        if others:
            names[len(named) + (SHARED_ROWS - 1) / 2] = f"{others:,} smaller sites"
        heading = "Events /\npatients" if validation.outcome.task == "binary" else "Patients"
        width = 0.62 * TEXT_SIZE * max(map(len, ["patients", *counts.values()]))
        _write(panels[0], counts, 0, -6)
        _write(panels[0], names, 0, -14 - width)
        _write(
            panels[0],
            dict(zip(below, ["Average site", "New site"], strict=False)),
            0,
            -14 - width,
            bold=True,
        )
        place = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "right"}
        panels[0].annotate(heading, (0, 1), (-6, 6), size=TEXT_SIZE, weight="bold", **place)  # type: ignore[arg-type]

    caption = ["Each site's estimate, with its 95% confidence interval."]
    if not validation.resamples:
        caption = ["Each site's estimate."]
    if len(validation.assessed) > MOST_SITE_ROWS:
        caption.append(
            f"It shows the {len(sites):,} of {len(validation.assessed):,} sites that have an "
            "estimate which is not withheld."
        )
    if others:
        caption.append(f"The {LARGEST} largest are named, and the rest are sorted in each panel.")
    if found:
        caption.append(
            "The diamond spans the confidence interval of the average, and the bar is the 95% "
            "prediction interval for a new site."
        )
    if any(e.value is not None and not solid for each in marks.values() for e, solid in each):
        caption.append("A hollow mark is a site that is not pooled, or whose count is hidden.")
    if any(site.evidence.counts.hides_events for site in named):
        pooled = ", although it may have been pooled" * bool(found)
        caption.append(f"A dash stands for what is withheld{pooled}.")
    if "observed_expected" in keys:
        caption.append("An observed/expected ratio under 1 means that the risks are too high.")
    tall = 0.28 if len(validation.assessed) <= MOST_APART else 0.16
    return draw(name, " ".join(caption), plot, 0.95 + tall * (last + 1), columns=len(keys))


def _outcome(validation: Validation) -> int | None:
    return 0 if validation.outcome.task == "binary" else None


def _estimate(validation: Validation, site: EvaluatedSite, key: str) -> Estimate:
    ratio = key == "observed_expected"
    return validation.ratio_at(site, 0) if ratio else site.evidence.measures[key]


def _row_name(site: EvaluatedSite, validation: Validation) -> str:
    if len(validation.assessed) > MOST_APART:
        return label(site.name, 12).replace("\n", " ")
    mixed = len({other.role for other in validation.sites}) > 1
    return label(site.heading if mixed else site.name, 24)


def _counts(site: EvaluatedSite, validation: Validation) -> str:
    each = [site.evidence.counts.shown("patients")]
    if validation.outcome.task == "binary":
        each.insert(0, site.evidence.counts.shown("patients_with_event", 0))
    return " / ".join("–" if count == WITHHELD else count_text(count) for count in each)


def _text(estimate: Estimate, key: str) -> str:
    """Write an estimate and its interval briefly, or else why there is none."""
    if estimate.value is None:
        early = estimate.reason == FEW_REMAIN
        return "–" if estimate == HIDDEN else "follow-up too short" if early else "undefined"
    form = f"z.{3 if key == 'net_benefit' else 2}f"
    if estimate.lower is None or estimate.upper is None:
        return format(estimate.value, form)
    return f"{estimate.value:{form}} [{estimate.lower:{form}}, {estimate.upper:{form}}]"


def _write(
    axes: "Axes", texts: Mapping[Any, str], side: int, gap: float, *, bold: bool = False
) -> None:
    """Write a text in each row, `gap` points from the left (0) or the right (1) of the axes."""
    for row, text in texts.items():
        axes.annotate(
            text,
            (side, row),
            (gap, 0),
            xycoords=axes.get_yaxis_transform(),
            textcoords="offset points",
            ha="left" if side else "right",
            va="center",
            size=TEXT_SIZE,
            weight="bold" if bold else "normal",
            annotation_clip=False,
        )


def _draw_sites(
    axes: "Axes",
    key: str,
    marks: Sequence[tuple[Estimate, bool]],
    rows: np.ndarray,
    named: int,
    pooled: Pooled | None,
) -> None:
    """Draw each estimate and interval, solid or hollow, and the first `named` of them large.

    An estimate beyond the axis is an arrowhead at its end.
    """
    ends = whiskers([estimate for estimate, _ in marks]).reshape(3, -1)
    solid, large = np.array([solid for _, solid in marks], bool), np.arange(len(marks)) < named
    low, high = _limits(key, ends[:, solid & large], pooled)
    value, lower, upper = ends.clip(low, high)
    lines = np.column_stack([lower, upper, np.full(len(marks), np.nan)])  # one path, with gaps
    side = np.sign(ends[0] - value)
    for kind, colour, face in ((solid, BLUE, BLUE), (~solid, GREY, "white")):
        for chosen, size, width in ((kind & large, 4, 1.1), (kind & ~large, 1.2, 0.15)):
            axes.plot(lines[chosen].ravel(), rows[chosen].repeat(3), color=colour, lw=width)
            style = {"color": colour, "mfc": face, "ms": size, "mew": width, "clip_on": False}
            for beyond, marker in ((0, "s"), (-1, "<"), (1, ">")):
                if (mask := chosen & (side == beyond)).any():
                    axes.plot(value[mask], rows[mask], marker, **style)  # type: ignore[arg-type]
    if key in PERFECT:
        axes.axvline(PERFECT[key], **GUIDE)
    if key == "observed_expected":
        inside = [ticks for ticks in _RATIO_TICKS if low <= ticks[0] or ticks[-1] <= high]
        axes.set_xscale("log")
        axes.set_xticks(inside[-1], [f"{tick:g}" for tick in inside[-1]])
        axes.set_xticks([], minor=True)
    else:
        axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])
    axes.set_xlim(low, high)


def _limits(key: str, ends: np.ndarray, pooled: Pooled | None) -> tuple[float, float]:
    """Return an axis that shows the intervals, but is not stretched by a few wild ones."""
    values = ends[0][np.isfinite(ends[0])]
    usual = _USUAL.get(key, MEASURES[key].range)
    points = [
        *ends.ravel(),
        *([pooled.prediction_lower, pooled.prediction_upper] if pooled else []),
    ]
    shown = np.array(points, float).clip(*usual)
    shown = np.r_[shown, np.median(values) if len(values) else np.nan, PERFECT.get(key, np.nan)]
    if key == "observed_expected":
        shown = np.r_[shown[shown > 0], 0.8, 1.25]
        return float(shown.min() / 1.08), float(shown.max() * 1.08)
    low, high = (np.nanmin(shown), np.nanmax(shown)) if np.isfinite(shown).any() else (0.5, 1)
    margin = 0.05 * (high - low) or 0.05
    return float(low - margin), float(high + margin)


def _draw_pooled(axes: "Axes", pooled: Pooled, average: float, new: float) -> None:
    (value, lower, upper), half = whiskers([pooled.mean])[:, 0], 0.35 * (new - average)
    corners = [average, average - half, average, average + half]
    axes.fill([lower, value, upper, value], corners, color="black")
    axes.hlines(new, *whiskers([pooled.prediction])[1:, 0], color=RED, linewidth=5)
