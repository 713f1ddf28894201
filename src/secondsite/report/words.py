"""The formatting of numbers and of the phrases around them, for the page and the terminal."""

from collections.abc import Sequence

from secondsite.disclosure import WITHHELD, Count
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.publishing import HIDDEN
from secondsite.metrics.validation import OVERALL, EvaluatedSite, Validation
from secondsite.report.page import Cell

MOST_DESCRIBED = 2  # beyond this many sites or outcomes, the sentences list names only


def suppression(limit: int) -> list[str]:
    """Return the sentence that says which counts are hidden, unless none is."""
    text = (
        f"To protect patients' privacy, counts of characteristics and outcomes under {limit} "
        "are not shown, and neither are counts, measures or curves from which they could be "
        "calculated."
    )
    return [text] if limit > 1 else []


def count_text(count: Count) -> str:
    return count if isinstance(count, str) else f"{count:,}"


def joined(parts: Sequence[str]) -> str:
    return " and ".join(parts) if len(parts) < 3 else f"{', '.join(parts[:-1])}, and {parts[-1]}"


def counted(count: Count, unit: str) -> str:
    """Return a count with its unit, as in "1 site" or "2,000 sites"."""
    if count == WITHHELD:
        return WITHHELD
    return f"{count_text(count)} {unit}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def with_interval(estimate: Estimate, form: str, factor: float = 1) -> Cell:
    """Format a value and any interval, each multiplied by `factor`."""
    ends = estimate.value, estimate.lower, estimate.upper
    value, lower, upper = ("" if end is None else format(factor * end, form) for end in ends)
    return Cell(value, f"({lower} to {upper})" if lower and upper else "")


def cell(estimate: Estimate, key: str) -> Cell:
    """Format the value and interval of the measure `key` for a table."""
    if estimate == HIDDEN:
        return Cell(WITHHELD)
    if estimate.value is None:
        return Cell("undefined", estimate.reason or "")
    return with_interval(estimate, f"z,.{MEASURES[key].decimals}f")


def inline(estimate: Estimate, key: str) -> str:
    """Format the value and interval of the measure `key` for a sentence."""
    return str(cell(estimate, key))


def span(estimate: Estimate, key: str) -> str:
    """Format only the interval of the measure `key`."""
    return cell(estimate, key).detail.strip("()")


def significant(estimate: Estimate) -> Cell:
    """Format a value of unknown size to four significant digits, without its interval."""
    return cell(estimate, "") if estimate.value is None else Cell(f"{estimate.value:.4g}")


def at_site(validation: Validation, site: EvaluatedSite) -> str:
    """Name a site in a sentence, as in "at north"."""
    if site is validation.overall and site.name == OVERALL:
        return "at all sites together"
    return "in these data" if [s.name for s in validation.sites] == ["all"] else f"at {site.name}"


def chance_note(difference: Estimate) -> str:
    """Return a caution if a difference has an interval that includes 0, and otherwise ""."""
    has_width = (difference.upper or 0) - (difference.lower or 0) >= 1e-6
    return ", which may be due to chance" if has_width and not difference.excludes(0) else ""
