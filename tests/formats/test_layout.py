"""What the survey of layouts takes for a mistake, and what it lets be."""

import random
from itertools import groupby

import pytest

from hf_shardsafe.formats.base import Record
from hf_shardsafe.formats.tar.layout import LayoutSurvey
from hf_shardsafe.formats.tar.names import split_name
from hf_shardsafe.storage.shard import Shard


def surveyed(*shards, key_split="first"):
    """Each shard is a list of member names."""
    total = LayoutSurvey(key_split)
    for number, names in enumerate(shards):
        survey = LayoutSurvey(key_split)
        for key, members in groupby((split_name(name, key_split) for name in names), lambda member: member.key):
            survey.add(Record(key, tuple(member.field for member in members), [], 0, Shard(f"{number}.tar")))
        total.merge(survey)
    return total


def findings(*shards, key_split="first"):
    return surveyed(*shards, key_split=key_split).findings()


def records(*fields, count=40, key="{}"):
    return [f"{key.format(number)}.{field}" for number in range(count) for field in fields]


def optional(always, sometimes):
    chance = random.Random(0)
    return [f"{n}.{field}" for n in range(200) for field in (*always, *(f for f in sometimes if chance.random() < 0.3))]


SOUND = {
    "plain": [records("jpg", "txt")],
    "numbered frames": [records("0.jpg", "1.jpg", "2.jpg", "3.jpg")],
    "many frames": [records(*(f"{frame}.jpg" for frame in range(32)), count=100)],
    "clips of any length": [[f"{clip}.{frame}.jpg" for clip in range(40) for frame in range(1 + clip * 7 % 30)]],
    "few records of many named fields": [records(*(f"{name}.png" for name in "abcdefghijkl"), count=2)],
    "optional fields": [optional(["jpg"], ["mask.png", "depth.png", "thumb.jpg", "a.json", "b.json", "txt"])],
    "an optional second pair": [optional(["jpg", "txt"], ["neg.jpg", "neg.txt"])],
    "compressed fields": [records("json.gz", "npy.zst")],
    "jpg or png": [records("jpg", key="a{}") + records("PNG", key="b{}")],
    "a shard of wav and one of flac": [records("wav", key="a{}"), records("flac", key="b{}")],
    "images or videos with text": [records("jpg", "txt"), records("mp4", "txt")],
    "linked by a third kind": [records("jpg", key="a{}") + records("txt", key="b{}") + ["c.jpg", "c.txt"]],
    "keys that start again in each shard": [records("jpg", "txt"), records("jpg", "txt")],
    "dots in folders": [records("jpg", key="v1.0/{}")],
    "no records": [[]],
}

DOTS = {
    "cats and dogs": (records("jpg", count=20, key="cat.{}") + records("jpg", count=20, key="dog.{}"), "cat.0.jpg"),
    "dates": ([f"2024.{month:02d}.{day:02d}.jpg" for month in (1, 2) for day in range(1, 9)], "2024.01.01.jpg"),
    "hashes": ([f"img{n}_jpg.rf.{n * 7919:x}.{field}" for n in range(40) for field in ("jpg", "txt")], "rf.0.jpg"),
    "one stray": ([*records("jpg", "txt"), "St. Ives.jpg", "St. Ives.txt"], "St. Ives.jpg"),
    "two in one": ([*records("jpg", "txt"), "39.5.jpg", "39.5.txt"], "39.5.jpg"),
}

APART = {
    "paired shards": ([records("jpg"), records("txt")], "join"),
    "paired shards of one kind": ([records("jpg", key="images/{}"), records("png", key="masks/{}")], "join"),
    "unpaired names": ([records("jpg", key="img_{}") + records("txt", key="caption_{}")], "one key"),
    "a table among the records": ([["labels.csv", *records("jpg")]], "'labels.csv'"),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_layouts_raise_no_alarm(name):
    assert findings(*SOUND[name]) == []
    assert surveyed(*SOUND[name]).clear_dots() is None


@pytest.mark.parametrize(
    "names",
    [
        records(*(f"{frame}.jpg" for frame in range(20)), count=2, key="clip{}"),
        [f"{name}.{field}" for name in ("chair", "desk") for field in ("json", *(f"{n}.png" for n in range(24)))],
        [f"clip{clip}.{100 * clip + 4 * frame}.jpg" for clip in range(8) for frame in range(4)],
        [f"{n}.{side}.jpg" for n, side in enumerate(["left", "right", "top", "bottom"])],
    ],
    ids=["a few clips", "views and a label", "frames of a longer video", "one view each"],
)
def test_a_layout_that_may_be_sound_gets_a_warning_at_most(names):
    assert findings(names)
    assert surveyed(names).clear_dots() is None


@pytest.mark.parametrize("name", DOTS)
def test_dots_are_noticed_and_the_last_dot_mends_them(name):
    names, member = DOTS[name]
    (finding,) = findings(names)
    assert finding.kind == "dots"
    assert member in finding.message
    assert findings(names, key_split="last") == []
    assert bool(surveyed(names).clear_dots()) == (name in ("cats and dogs", "hashes"))


@pytest.mark.parametrize("name", APART)
def test_fields_that_are_never_together_are_noticed(name):
    shards, advice = APART[name]
    (finding,) = findings(*shards)
    assert finding.kind == "apart"
    assert advice in finding.message


def test_the_last_dot_where_the_first_was_meant():
    (finding,) = findings(records("input.jpg", "output.txt"), key_split="last")
    assert 'key_split="first"' in finding.message
