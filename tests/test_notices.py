import json

import pytest

from secondsite.notices import (
    given_notices,
    hint,
    keep_notices,
    kept_notices,
    notice,
    repeat_notices,
    show_notices,
)


def give():
    notice("export is cut into 3 sites.", minor=True)
    for number, site in enumerate("abcdefgh"):
        notice(f"{site}.csv: {number + 1},200 value(s) of V2 are impossible.")
    notice("a.csv: 7 value(s) of V3 are impossible.")
    for site in ("north", "south"):
        notice(f"The model lacks HR at {site}.", site)


MERGED = [
    "a.csv: 1,200 value(s) of V2 are impossible. Much the same holds for b.csv, c.csv, d.csv, "
    "e.csv, f.csv and 2 more.",
    "a.csv: 7 value(s) of V3 are impossible.",
    "The model lacks HR at north. The same holds for south.",
    "export is cut into 3 sites.",
]


def test_each_thing_is_said_once_for_all_sites_and_minor_things_last(caplog):
    with keep_notices():
        give()
        show_notices()
        give()
        assert kept_notices() == MERGED
    assert caplog.messages == MERGED


def test_stored_notices_merge_with_those_that_are_given_again():
    with keep_notices(quietly=True):
        give()
        stored = json.loads(json.dumps(given_notices()))
    with keep_notices(quietly=True):
        notice("a.csv: 1,200 value(s) of V2 are impossible.")
        repeat_notices(stored)
        assert kept_notices() == MERGED


def test_a_run_that_fails_still_shows_its_notices(caplog):
    @keep_notices()
    def run():
        give()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run()
    assert caplog.messages == MERGED


def test_sentences_that_end_in_the_same_list_are_not_merged():
    said = [f"These sites have no {what} at all: 505, 521." for what in ("labels", "events")]
    with keep_notices(quietly=True):
        for message in said:
            notice(message)
        assert kept_notices() == said


def test_a_hint_is_given_once_and_not_in_a_fold(caplog):
    with keep_notices():
        with keep_notices(quietly=True):
            hint("In a fold.")
        hint("Rename it.")
        hint("Rename it.")
    assert caplog.messages == ["Rename it."]
