"""The section on who was studied: the flow of participants, Table 1, and the counts by site."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from secondsite.disclosure import WITHHELD, Count
from secondsite.metrics.validation import Validation
from secondsite.report.characteristics import Characteristics, table_one
from secondsite.report.page import ReportTable, Row, Section
from secondsite.report.tables import count_table
from secondsite.report.words import counted, suppression

ROLE_NAMES = {
    "internal test": "Internal tests",
    "external": "External sites",
    "left out": "Sites left out in turn",
    "recalibrated here": "Recalibrated sites",
    None: "All sites",
}


@dataclass(frozen=True)
class Step:
    """One line of the flow of participants."""

    data: str
    what: str
    count: Count
    unit: str


@dataclass(frozen=True)
class Participants:
    """What a command knows of its data, beyond the rows that it scores."""

    flow: Sequence[Step] = field(default_factory=list)  # from the files up to the scored parts
    characteristics: Characteristics | None = None
    parts_hidden: bool = False  # whether the size of the test part is, and so of the other two
    counts_unlabelled: bool = False  # whether `flow` has already left out those with no outcome


def whole_flow(validation: Validation, participants: Participants) -> list[Step]:
    """Return the flow with its last steps, from the patients of each role to those scored."""
    steps = list(participants.flow)
    for role, total in validation.by_role.items():
        counts = total.counts
        lost = {
            "no outcome": 0 if participants.counts_unlabelled else counts.patients_without_label
        }
        lost["no score" if validation.is_score else "no risk"] = counts.patients_without_risk
        scored, lines = counts.shown("patients"), dict[str, Count]()
        if any(lost.values()):
            lines["To be scored"] = (
                WITHHELD if isinstance(scored, str) else scored + sum(lost.values())
            )
        lines |= {f"Left out: {reason}": count for reason, count in lost.items() if count}
        lines["Scored"] = scored
        steps += [Step(ROLE_NAMES[role], what, count, "patient") for what, count in lines.items()]
    return steps


def cohort_section(validation: Validation, participants: Participants) -> Section:
    rows: list[Row] = [
        [step.what, step.data, counted(step.count, step.unit)]
        for step in whole_flow(validation, participants)
    ]
    note = "Each exclusion is counted once, under the first reason that applies."
    tables = [ReportTable("flow", "Flow of participants", ["Step", "Data", "Number"], rows, note)]
    text = suppression(validation.limit)
    if participants.characteristics:
        tables.append(table_one(participants.characteristics, validation))
    return Section("Cohort", text, tables=[*tables, count_table(validation)])
