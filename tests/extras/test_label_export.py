"""An export trains on the text that was labelled, whichever of the file's items it holds."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from toys import write_jsonl

from lm_human_preference_details.extras import label
from lm_human_preference_details.lib import data
from lm_human_preference_details.lib.data import spacing

WALKING = {"query": "She was walk", "sample0": "ing.", "sample1": "ed."}
FILM = {"query": "The film was", "sample0": " a delight.", "sample1": " too long."}


def exported_texts(file, answered, is_earlier_store=False):
    ((store, name),) = label.open_candidates(file, Path("c.sqlite")).values()
    for item in label.read_items(file)[:answered]:
        store.answer(name, item.key, "tab", 0)
    if is_earlier_store:
        with closing(sqlite3.connect("c.sqlite")) as db, db:
            db.execute("UPDATE items SET details = '{}'")
    label.main(label.Args(str(file), export="labels.jsonl"))
    joined = [spacing.joined(each.query, each.samples) for each in data.read_labels("labels.jsonl")]
    return [query + samples[0] for query, samples in joined]


@pytest.mark.parametrize("is_earlier_store", [False, True])
@pytest.mark.parametrize("records", [[WALKING | {"exact_spaces": True}], [WALKING, FILM]])
def test_exact_spaces_stay_exact(records, is_earlier_store):
    file = write_jsonl(Path("c.jsonl"), records)
    assert exported_texts(file, 1, is_earlier_store) == ["She was walking."]


def test_typed_samples_still_get_their_spaces_although_one_has_a_stray_space():
    Path("c.csv").write_text("query,sample0,sample1\nThe film was,a delight.,too long.\nMy dog is, kind.,old.\n")
    assert exported_texts(Path("c.csv"), 2) == ["The film was a delight.", "My dog is kind."]
