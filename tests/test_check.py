"""check.py and the exercises."""

import inspect
from pathlib import Path

import check
import exercises
import pytest
from lib.grading.functions import RIGHT, UNTRIED, UNWRITTEN, WRONG
from lib.grading.hints import HINTS
from toys import SMALL

from lm_human_preference_details.messages import UserError

SOURCES = {stage: inspect.getsource(SMALL[stage]) for stage in ("reward", "policy")}
WHITEN = "rewards = whiten(rewards) + rewards.mean()"
# (the script, the function in which the mistake is made): [(our code, the code in its place), ...]
IN_FUNCTIONS = {
    ("policy", "adam_step"): [("eps=1e-5 / math.sqrt(1 - 0.999**t)", "eps=1e-5")],
    ("policy", "Policy.forward"): [("(hidden) / self.temperature)", "(hidden))")],
    ("policy", "whiten"): [("x.var(correction=0)", "x.var()")],
    ("policy", "load_model"): [(".eval()", ".train()")],
    ("policy", "hidden_states"): [("(mask.cumsum(1) - 1).clamp(min=0)", "torch.ones_like(tokens).cumsum(1) - 1")],
    ("policy", "score_responses"): [("[torch.arange(len(tokens)), last]", "[:, -1]")],
    ("policy", "next_batch"): [("pad_left(queries), pad", "pad_left([prefix + q + suffix for q in queries]), pad")],
    ("policy", "backward_loss"): [(WHITEN, "rewards = whiten(rewards)")],
    ("policy", "value_loss"): [("0.5 * torch.maximum(plain, clipped)", "0.5 * plain")],
    ("policy", "truncate_responses"): [("responses.masked_fill(earlier_ends > 0, PAD)", "responses")],
    ("policy", "sample_responses"): [("(logits / temperature).softmax", "logits.softmax")],
    ("policy", "make_query"): [("while end_token is not None", "while False")],
    ("policy", "Policy.__init__"): [("nn.init.zeros_(self.value_head.weight)", "pass")],
    ("reward", "normalize"): [("std(correction=0)", "std()")],
    ("reward", "RewardModel.__init__"): [("torch.tensor(1.0))", "torch.tensor(1.0), requires_grad=False)")],
    ("reward", "RewardModel.forward"): [("tokens)[:, -1]).squeeze", "tokens)[:, 0]).squeeze")],
}
ALONE = {
    "value loss kept out": (
        "policy",
        "Policy.forward",
        "gradient",
        ("value_head(hidden)", "value_head(hidden.detach())"),
    ),
    "no annealing": ("policy", "train", "adam_step another `lr`", ("ppo.lr * (1 - update / num_updates)", "ppo.lr")),
    "no annealing, reward": ("reward", "train", "adam_step another `lr`", (" * (1 - step / len(batches))", "")),
    "prefix shown": ("policy", "train", "score_responses another `queries`", ("l, queries, roll", "l, contexts, roll")),
    "whole batch": ("policy", "train", "backward_loss another `rewards`", ("steps = []", f"steps = []; {WHITEN}")),
}


def graded(stage, *edits):
    source = SOURCES[stage]
    for ours, theirs in edits:
        assert source.count(ours) == 1, ours
        source = source.replace(ours, theirs)
    (copy := Path("my copy")).write_text(source)
    return check.grade(copy)


def marked(marks, mark):
    return {name for name, (found, _) in marks.items() if found == mark}


@pytest.mark.parametrize("stage", SOURCES)
def test_the_small_scripts_pass(stage, capsys):
    assert check.main(check.Args(Path(SMALL[stage].__file__))) == 0
    lines = capsys.readouterr().out.splitlines()[:-2]
    assert len(lines) > 10 and all(line[37:].startswith(RIGHT) for line in lines)


@pytest.mark.parametrize("stage", SOURCES)
def test_each_mistake_is_caught_in_its_function_and_hides_no_other(stage):
    made = {name: edits for (script, name), edits in IN_FUNCTIONS.items() if script == stage}
    marks = graded(stage, *(edit for edits in made.values() for edit in edits))
    assert marked(marks, WRONG) == {*made, "train"}
    assert all("expected" in marks[name][1] and "docs/details.md" in marks[name][1] for name in made)


@pytest.mark.parametrize("mistake", [pytest.param(n, marks=[pytest.mark.slow] * (i > 1)) for i, n in enumerate(ALONE)])
def test_a_mistake_that_no_result_of_a_function_shows(mistake):
    stage, where, words, edit = ALONE[mistake]
    marks = graded(stage, edit)
    assert marked(marks, WRONG) == {where, "train"} and words in marks[where][1]


def test_a_copy_with_a_new_option_and_other_functions_passes():
    marks = graded(
        "policy",
        ("    gamma: float = 1.0", "    ent_coef: float = 0.0\n    gamma: float = 1.0"),
        ("ppo.vf_coef * vf_loss", "ppo.vf_coef * vf_loss - ppo.ent_coef * entropies.mean()"),
        ("def whiten(x: Tensor)", "def whiten(x: Tensor, unused: int = 0)"),
        ("def shape_rewards(", "def pay("),
        ("= shape_rewards(", "= pay("),
    )
    assert marked(marks, UNTRIED) == {"whiten", "shape_rewards"} and not marked(marks, WRONG)


def test_the_blank_files_fail_every_exercise_and_nothing_else(tmp_path):
    exercises.main(exercises.Args(tmp_path / "mine"))
    marks = [check.grade(tmp_path / f"mine/train_{stage}.py") for stage in SOURCES]
    assert set().union(*(marked(each, UNWRITTEN) for each in marks)) == set(HINTS)
    assert not any(marked(each, WRONG) or marked(each, RIGHT) & set(HINTS) for each in marks)
    assert (tmp_path / "mine/train_both.py").read_text() == inspect.getsource(SMALL["both"])
    with pytest.raises(UserError, match="nothing is overwritten"):
        exercises.main(exercises.Args(tmp_path / "mine"))


@pytest.mark.parametrize(("text", "words"), [("def f(:", "SyntaxError"), ("x = 1", "is no trainer"), (None, "no such")])
def test_what_is_no_trainer_gets_a_message(text, words, tmp_path):
    if text:
        (tmp_path / "copy.py").write_text(text)
    with pytest.raises(UserError, match=words):
        check.grade(tmp_path / "copy.py")
