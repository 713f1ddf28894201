"""The events that a site had, and those that its risks led one to expect."""

from dataclasses import dataclass

from secondsite.metrics.sample import Sample


@dataclass(frozen=True)
class Tally:
    """One outcome at one site."""

    observed: float


def tallies_of(sample: Sample) -> list[Tally]:
    """Return a tally for each outcome, of a sample all of whose rows can be scored."""
    return [Tally(float(events)) for events in ((sample.labels == 1) & sample.usable).sum(0)]
