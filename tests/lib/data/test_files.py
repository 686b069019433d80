"""Small files in the shape of public ones (cases/, all made up): each is read rightly, or refused with its cure."""

import csv
import gzip
import json
import random
import re
import textwrap
from datetime import date
from pathlib import Path

import datasets
import openpyxl
import pytest
from toys import (
    LETTERS,
    ROOT,
    assert_same_stage,
    char_tokenizer,
    curves,
    make_labels,
    make_model,
    read_jsonl,
    write_jsonl,
)
from toys import both as train_both

from lm_human_preference_details.extras import train_sft_accelerate as sft
from lm_human_preference_details.extras.lib.candidates import Candidates, read_candidates
from lm_human_preference_details.extras.lib.demonstrations import load_demonstrations
from lm_human_preference_details.lib import data
from lm_human_preference_details.lib.checks import UserError
from lm_human_preference_details.lib.data.dialogues import messages_of

CASES = ROOT / "tests/cases"
FRUIT, CHERRY = "Name a red fruit.", "A cherry is red."


def labels(source, *rename):
    return [(x.query, x.samples, x.target) for x in data.read_labels(str(CASES / source), rename)]


def rows(source, *rename):
    return list(data.load_texts(str(CASES / source), None, 64, rename=rename).rows)


def assert_refused(source, field):
    """The message lists the field, and leaves to the user what it is."""
    with pytest.raises(UserError, match=f"found the fields .*'{field}'.*--rename-fields FIELD=prompt"):
        labels(source)


def learned(source, tokenizer, *rename):
    texts = load_demonstrations(str(CASES / source), data.TextFormat(tokenizer), 64, rename)
    return [tuple(data.decode(tokenizer, [x.tokens[: -x.learned], x.tokens[-x.learned : -1]])) for x in texts]


# ---- Once read wrongly, in silence


@pytest.mark.parametrize(
    "names",
    [
        ("Train.jsonl", "Test.jsonl"),
        ("train.jsonl", "val.jsonl"),
        ("myTrain1.jsonl", "myTest1.jsonl"),
        ("train_test/train/0.jsonl", "train_test/test/0.jsonl"),
    ],
)
def test_only_the_train_split_of_a_folder_is_read(names, tmp_path, capsys):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(tmp_path / name, [{"prompt": name, "chosen": "a", "rejected": "b"}])
    assert [query for query, *_ in labels(tmp_path)] == [names[0]] and names[1] in capsys.readouterr().out
    assert [query for query, *_ in labels("splits_underscore")] == ["train_prefs"]


def test_a_held_out_file_is_not_trained_on_beside_one_of_no_split(tmp_path):
    for name in ("val", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}])
    assert rows(tmp_path) == ["test", "val"]
    write_jsonl(tmp_path / "data.jsonl", [{"prompt": "data"}])
    with pytest.raises(UserError, match=r"test\.jsonl looks held out"):
        rows(tmp_path)


def test_a_shared_opening_is_no_prompt_while_another_field_may_be(tmp_path):
    assert_refused("prompt_named_problem.jsonl", "problem")
    assert labels("prompt_named_problem.jsonl", "problem=prompt")[0][0] == "What is 0+1?"
    query, samples, _ = labels("sharegpt_shared_opening.jsonl")[0]
    assert messages_of(query) == [{"role": "user", "content": FRUIT}] and samples[0] == " The answer is a cherry."
    pair = {"chosen": "It is red", "rejected": "It is blue"}
    assert_refused(write_jsonl(tmp_path / "a.jsonl", [{"题目": "什么颜色", **pair}]), "题目")
    assert labels(tmp_path / "a.jsonl", "题目=") == labels(write_jsonl(tmp_path / "b.jsonl", [{"id": "x-1", **pair}]))
    replies = {name: [{"role": "assistant", "content": text}] for name, text in pair.items()}
    assert_refused(write_jsonl(tmp_path / "c.jsonl", [{"question": "Which?", **replies}]), "question")


def test_a_prompt_that_every_response_repeats_is_read_once(tmp_path):
    assert labels("prompt_repeated.jsonl") == [("The sky is", [" blue", " green"], 0)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "A", "chosen": "Apple", "rejected": "Ant"}])
    assert labels(path) == [("A", ["Apple", "Ant"], 0)]


def test_prose_in_another_script_and_a_casual_list_are_kept_whole():
    assert " ".join(rows("russian_prose.txt")).split() == (CASES / "russian_prose.txt").read_text("utf-8").split()
    assert rows("casual_prompts.txt") == (CASES / "casual_prompts.txt").read_text().splitlines()
    assert len(rows("casual_prompts.txt")) == 30


ALPHABETS = ["abcdefghij_", "абвгдежзик", "αβγδεζηθικ", "山水火木金土日月人口"]


@pytest.mark.parametrize("alphabet", ALPHABETS, ids=["Latin", "Cyrillic", "Greek", "Chinese"])
def test_each_word_reaches_a_text_or_is_counted_as_dropped(alphabet, tmp_path, capsys):
    rng, as_prose = random.Random(0), 0
    for _ in range(60):

        def sentence():
            words = " ".join("".join(rng.choices(alphabet, k=rng.randint(2, 7))) for _ in range(rng.randint(1, 25)))
            return rng.choice([str.capitalize] * 5 + [str.upper])(words) + rng.choice([".", ".", "?", "", "。"])

        parts = [" ".join(sentence() for _ in range(rng.choice([1, 1, 6]))) for _ in range(rng.randint(1, 30))]
        width = rng.choice([60, 72, 10**6])
        text = rng.choice(["\n", "\n\n", "\n\n"]).join(textwrap.fill(part, width) for part in ["Chapter 1", *parts])
        (tmp_path / "a.txt").write_text(text, rng.choice(["utf-8", "utf-16"]))
        kept, output = " ".join(rows(tmp_path / "a.txt")).split(), capsys.readouterr().out
        dropped = sum(int(count.replace(",", "")) for count in re.findall(r"dropped ([\d,]+) words", output))
        remaining = iter(text.split())
        assert all(word in remaining for word in kept) and len(kept) + dropped == len(text.split())
        assert dropped <= 2 or alphabet == ALPHABETS[0]  # only capitals in Latin letters pass for a heading
        as_prose += "wrapped prose" in output
    assert as_prose > 5 or alphabet == ALPHABETS[3]


def test_tables_that_pass_for_text(gpt2_tokenizer):
    assert learned("sft_unicode_text.txt", gpt2_tokenizer) == [("Q1", " A1"), ("Q2", " A2")]
    assert [list(ids) for ids in rows("query_ids.csv")] == [[464, 2646, 373], [1, 2]]


def test_identical_responses_are_refused_or_counted(toy, tmp_path, capsys):
    with pytest.raises(UserError, match="responses are identical"):
        toy.train("reward", "run", label_dataset=CASES / "identical_pairs.jsonl")
    pairs = [{"prompt": "abc", "chosen": "xyz", "rejected": "xyz" if n < 3 else "zyx"} for n in range(8)]
    toy.train("reward", "run", label_dataset=write_jsonl(tmp_path / "a.jsonl", pairs))
    assert "In 3, all responses are the same" in capsys.readouterr().out


@pytest.mark.parametrize("write", [json.dumps, repr, lambda x: repr(x).replace("}, {", "}\n {")])
def test_messages_that_were_saved_as_text_are_messages_and_other_json_is_text(write, tmp_path):
    asked, replies = {"role": "user", "content": FRUIT}, [{"content": x, "role": "assistant"} for x in (CHERRY, "No.")]
    pair = dict(zip(("chosen", "rejected"), ([asked, reply] for reply in replies), strict=True))
    expected = labels(write_jsonl(tmp_path / "a.jsonl", [pair]))
    assert labels(write_jsonl(tmp_path / "a.jsonl", [{name: write(x) for name, x in pair.items()}])) == expected
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", *pair], [FRUIT, *(write([reply]) for reply in replies)]])
    assert labels(tmp_path / "a.csv") == expected
    answers = [write({"from": "Oslo", "to": "Rome"}), write([{"role": "cook"}])]
    path = write_jsonl(tmp_path / "a.jsonl", [dict(zip(("prompt", *pair), ["Trip?", *answers], strict=True))])
    assert labels(path) == [("Trip?", answers, 0)]


def test_whole_dialogues_beside_their_question_are_split_at_the_reply(tmp_path):
    cue = f"\n\nHuman: {FRUIT}\n\nAssistant:"
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": FRUIT, "chosen": cue + " Plum", "rejected": cue + " Pea"}])
    assert labels(path) == [(cue, [" Plum", " Pea"], 0)]


def test_no_part_of_a_demonstration_is_dropped_in_silence(tmp_path, gpt2_tokenizer):
    def read(**record):
        return learned(write_jsonl(tmp_path / "a.jsonl", [record]), gpt2_tokenizer)

    with pytest.raises(UserError, match="FIELD=prompt FIELD=response"):
        read(text=FRUIT, output=CHERRY)
    assert FRUIT in "".join(read(text=f"{FRUIT} {CHERRY}", output=CHERRY)[0])
    with pytest.raises(UserError, match="history"):
        read(prompt="And another?", response="A plum.", history=[[FRUIT, CHERRY]])
    later = [
        {"role": role, "content": x} for role, x in [("assistant", CHERRY), ("user", "More?"), ("assistant", "No")]
    ]
    assert read(prompt=FRUIT, completion=later) == read(messages=[{"role": "user", "content": FRUIT}, *later])


# ---- Once refused, though ordinary


def test_sharegpt_alpaca_and_messages(tmp_path, gpt2_tokenizer):
    (query, samples, best), _ = labels("sharegpt_pairs.json")
    assert messages_of(query) == [{"role": "user", "content": FRUIT}] and samples[best] == " " + CHERRY
    assert labels("alpaca_pairs.json")[0] == (FRUIT, [CHERRY, "No idea."], 0)
    assert learned("alpaca_sft.json", gpt2_tokenizer)[0] == (FRUIT, " " + CHERRY)
    assert rows("alpaca_sft.json")[0] == FRUIT
    alpaca = {"instruction": "Add.", "input": "1 2", "output": "3", "text": "Add. 1 2 3"}
    assert rows(write_jsonl(tmp_path / "a.jsonl", [alpaca])) == ["Add.\n\n1 2"]

    parts = [{"type": "text", "text": "Name a red "}, {"type": "text", "text": "fruit."}]
    chats = [{"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": CHERRY}]}]
    chats += [{"conversations": [{"from": "human", "value": FRUIT}, {"from": "gpt", "value": CHERRY}]}]
    for chat in chats:
        path, cue = write_jsonl(tmp_path / "a.jsonl", [chat]), f"\n\nHuman: {FRUIT}\n\nAssistant:"
        assert rows(path) == [cue] and learned(path, gpt2_tokenizer) == [(cue, " " + CHERRY)]
    parts.append({"type": "image_url", "image_url": "cherry.png"})
    with pytest.raises(UserError, match=r"record 1 .*image_url.* must be text"):
        rows(write_jsonl(tmp_path / "a.jsonl", chats[:1]))


@pytest.mark.parametrize(
    ("name", "rename", "bests"),
    [
        ("j_k_pairs.json", "question=prompt response_j=chosen response_k=rejected", [0, 0]),
        ("suffixed_pairs.jsonl", "chosen_response=chosen rejected_response=rejected", [0, 0]),
        ("indexed_pairs.json", "response_0=sample0 response_1=sample1 better_response_id=best", [0, 1]),
    ],
)
def test_a_refused_file_is_read_under_the_names_that_the_user_gives(name, rename, bests):
    assert_refused(name, rename.partition("=")[0])
    found = labels(name, *rename.split())
    assert [best for *_, best in found] == bests and found[0][0].strip() == FRUIT and found[0][1][0] == CHERRY


def test_renaming_serves_every_reader_and_leaves_other_files_alone(tmp_path, gpt2_tokenizer):
    (path := tmp_path / "a.csv").write_text("Our data\nThe Question;A;B\nq;x;y\n")
    rename = "the question=prompt", "A=chosen", "b=rejected"
    assert labels(path, *rename) == [("q", ["x", "y"], 0)] and rows(path, rename[0]) == ["q"]
    assert learned(path, gpt2_tokenizer, rename[0], "a=response") == [("q", " x")]
    assert read_candidates(str(path), [rename[0], "a=sample0", "b=sample1"]) == [Candidates("q", ["x", "y"])]
    assert labels("prompt_repeated.jsonl", *rename) == labels("prompt_repeated.jsonl")
    assert labels("wrapped_list.json", "chosen=rejected", "rejected=chosen")[0][1] == [" Bad 0", " Good 0"]
    with pytest.raises(UserError, match="with spaces between them"):
        labels(path, "a=chosen,b=rejected")


@pytest.mark.parametrize("name", ["pairs.jsonl.zst", "wrapped_list.json", "pandas_chat.csv", "save_to_disk"])
def test_further_containers(name):
    assert len(labels(name)) == len(rows(name)) == 3 and all("ood" in x[0] for _, x, _ in labels(name))


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes, and no data"])
    sheet = book.create_sheet("pairs")
    for row in [
        ["Prompt", "Chosen", "Rejected", "When"],
        ["a,\nb", " c", "NA", date.today()],
        ["q", 7, "007"],
        [*"xyz"],
    ]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert labels(tmp_path / "a.xlsx") == [("a,\nb", [" c", "NA"], 0), ("q", ["7", "007"], 0), ("x", ["y", "z"], 0)]
    sheet.append(["half", date(2020, 1, 2), "no"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"record 4 .*chosen is a date"):
        labels(tmp_path / "a.xlsx")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="the sheets pairs, pairs Copy all hold data"):
        labels(tmp_path / "a.xlsx")


def test_the_documented_lines_convert_label_studio_s_export(tmp_path):
    with pytest.raises(UserError, match="no layout"):
        labels("label_studio.json")
    (tmp_path / "export.json").write_bytes((CASES / "label_studio.json").read_bytes())
    page = (CASES.parents[1] / "docs/data.md").read_text()
    exec(re.search(r"Label Studio.*?```python\n(.*?)```", page, re.S)[1], {})
    tasks = json.loads((CASES / "label_studio.json").read_text())
    winners = [samples[best] for _, samples, best in labels(tmp_path / "labels.jsonl")]
    assert winners == [tasks[0]["data"]["answer1"], tasks[1]["data"]["answer2"]]


def test_refusals_name_the_cause(toy):
    with pytest.raises(UserError, match=r"the file is sorted.*hold-out by-prompt"):
        toy.train("reward", "run", label_dataset=CASES / "sorted_ratings.jsonl", labels__num_train=16)
    for read in (data.read_labels, read_candidates):
        with pytest.raises(UserError, match="sample0 is missing"):
            read(str(CASES / "candidates_from_one.csv"))


def test_a_compressed_file_is_known_by_its_content(tmp_path):
    (tmp_path / "a.jsonl").write_bytes((CASES / "pairs.jsonl.zst").read_bytes())
    (tmp_path / "b.jsonl").write_bytes(gzip.compress((CASES / "prompt_repeated.jsonl").read_bytes()))
    assert len(labels(tmp_path)) == 4


# ---- From Python


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list], ids=["list", "Dataset"])
def test_labels_and_queries_from_python_give_the_same_run_as_files(kind, toy, tmp_path):
    toy.train("both", tmp_path / "files", task__query_dataset=None)
    args = toy.args("both", tmp_path / "python", task__query_dataset=None)
    args.reward.label_dataset = kind(read_jsonl(toy.labels))
    for _ in range(2):  # the second time it is found finished
        train_both.train(args)
    assert_same_stage(tmp_path / "python/policy", tmp_path / "files/policy", exact=True)
    assert rows(toy.queries) == data.load_texts(kind(read_jsonl(toy.queries)), None, 8).raw(range(50))


def test_the_documented_use_from_python(tmp_path):
    page = (CASES.parents[1] / "docs/data.md").read_text()
    code = re.search(r"## From Python.*?```python\n(.*?)```", page, re.S)[1]
    base = make_model(tmp_path / "base", tokenizer=char_tokenizer(LETTERS, "<|endoftext|>"))
    assert len(code.splitlines()) <= 10
    exec(code.replace('"distilbert/distilgpt2"', repr(str(base))), {})
    (stage,) = tmp_path.glob("runs/*/policy")
    assert all(line["objective/score"] < 0 for line in curves(stage))


def test_fine_tuning_takes_a_list(toy):
    texts = [{"prompt": label["query"], "response": label["sample0"]} for label in make_labels(16)]
    for name, source in {"list": texts, "file": str(write_jsonl(Path("texts.jsonl"), texts))}.items():
        sft.train(sft.Args(source, str(toy.model), run_dir=name, max_length=32, batch_size=4))
    assert len(curves("list/sft")) == 4 and curves("list/sft") == curves("file/sft")
