"""check.py and the exercises."""

import inspect
from pathlib import Path

import check
import exercises
import pytest
from lib.grading.functions import RIGHT, UNTRIED, UNWRITTEN, WRONG, Grader
from lib.grading.hints import HINTS
from lib.launching.scripts import import_script
from small_mistakes import SMALL_MISTAKES, edited
from toys import SMALL

from lm_human_preference_details.lib.messages import UserError

STAGES = ("reward", "policy")
# Each copy has the mistakes of these details, which lie in different functions.
QUICK_COPIES = [(1, 3, 4, 5, 6, 7, 8, 11, 19, 21, 23, 24, 26, 27, 28), (9, 12)]
SLOW_COPIES = [(17, 18, 20, 25), (10,), (2,), (13,), (15,), (16,), (22,), (29,)]
WHITEN = "rewards = whiten(rewards) + rewards.mean()"
# What check.py says of a mistake between the functions.
IN_TRAIN = {
    "score_responses another `queries`": ("reward_model, queries, roll", "reward_model, contexts, roll"),
    "advantages_and_returns another `rewards`": ("step_stats = []", f"step_stats = []; {WHITEN}"),
}


def copy_of(stage, *edits):
    copy = Path("my copy")
    copy.write_text(edited(stage, *edits))
    return copy


def marked(marks, mark):
    return {name for name, (found, _) in marks.items() if found == mark}


def marks_on_tiny_inputs(stage, *edits):
    grader = Grader(SMALL[stage], import_script(copy_of(stage, *edits)))
    grader.try_examples()
    return grader.marks


@pytest.mark.parametrize("stage", STAGES)
def test_the_small_scripts_pass(stage, capsys):
    assert check.main(check.Args(Path(SMALL[stage].__file__))) == 0
    lines = capsys.readouterr().out.splitlines()[:-2]
    assert lines and all(line[37:].startswith(RIGHT) for line in lines)


def test_every_mistake_is_in_a_copy():
    assert sorted(sum(QUICK_COPIES + SLOW_COPIES, ())) == list(SMALL_MISTAKES)


@pytest.mark.parametrize(
    "details", [*QUICK_COPIES, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_COPIES)], ids=str
)
def test_each_mistake_is_caught_in_its_function_and_hides_no_other(details):
    made = [SMALL_MISTAKES[number] for number in details]
    marks = check.grade(copy_of(made[0].stage, *((each.ours, each.theirs) for each in made)))
    blamed = {each.function for each in made}
    assert marked(marks, WRONG) == blamed | {"train"}
    assert all("docs/details.md" in marks[name][1] for name in blamed - {"train"})
    assert not any(" raised " in marks[name][1] for name in blamed)


@pytest.mark.slow
@pytest.mark.parametrize("words", IN_TRAIN)
def test_a_mistake_between_the_functions_is_traced_to_an_input(words):
    marks = check.grade(copy_of("policy", IN_TRAIN[words]))
    assert marked(marks, WRONG) == {"train"} and words in marks["train"][1]


def test_a_wrong_exercise_is_shown_its_input_both_answers_and_the_passage():
    marks = marks_on_tiny_inputs(
        "policy",
        ("torch.maximum(plain_loss", "torch.minimum(plain_loss"),
        ("gamma * next_values", "next_values"),
        ("gamma * lam *", "lam *"),
    )
    assert marked(marks, WRONG) == {"estimate_advantages", "policy_loss"}
    # TD errors: 1 + 0.5 * 2 - 1, 0 + 0.5 * 4 - 2 and 8 - 4, which fade by 0.4. Without gamma: 2, 2 and 4, by 0.8.
    for words in ("rewards = [[1, 0, 8]]", "right: [[1.64, 1.6, 4]]", "yours: [[6.16, 5.2, 4]]", "Estimating the"):
        assert words in marks["estimate_advantages"][1]
    # The larger losses are -1.2, -1 and 1.1, and the smaller -1.5, -1.6 and 1.1.
    for words in ("advantages = [[1, 2, -1]]", "right: -0.3667", "yours: -0.6667", "The ratio and the clip"):
        assert words in marks["policy_loss"][1]


def test_the_last_line_names_the_first_exercise_that_is_wrong_or_missing():
    marks = marks_on_tiny_inputs(
        "reward",
        ("is_real.cumsum(1) - 1", "is_real.cumsum(1)"),
        ("std(correction=0)", "std()"),
    )
    assert check.next_step(marks) == "start with exercise 9, normalize, which is wrong"
    marks["preference_loss"] = UNWRITTEN, ""
    assert check.next_step(marks) == "start with exercise 1, preference_loss, which is not yet written"


def test_right_answers_of_another_form_pass_the_tiny_inputs():
    marks = marks_on_tiny_inputs(
        "policy",
        ("torch.multinomial(probabilities, 1)", "torch.distributions.Categorical(logits=logits).sample()[:, None]"),
        ("torch.maximum(plain_loss, clipped_loss)", "-torch.minimum(-plain_loss, -clipped_loss)"),
        ("positions[:, cached:].clamp(min=0)", "positions[:, cached:].abs()"),
        ("(variance + 1e-8).sqrt()", "(variance.sqrt() + 1e-8)"),
    )
    assert not marked(marks, WRONG)


@pytest.mark.slow
def test_a_copy_with_a_new_option_and_other_functions_passes():
    copy = copy_of(
        "policy",
        ("    gamma: float = 1.0", "    ent_coef: float = 0.0\n    gamma: float = 1.0"),
        ("ppo.vf_coef * vf_loss", "ppo.vf_coef * vf_loss - ppo.ent_coef * entropies.mean()"),
        ("def whiten(x: Tensor)", "def whiten(x: Tensor, unused: int = 0)"),
        ("def shape_rewards(", "def pay("),
        ("= shape_rewards(", "= pay("),
    )
    marks = check.grade(copy)
    assert marked(marks, UNTRIED) == {"whiten", "shape_rewards"} and not marked(marks, WRONG)


def test_the_blank_files_fail_every_exercise_and_nothing_else(tmp_path):
    exercises.main(exercises.Args(tmp_path / "mine"))
    marks = [check.grade(tmp_path / f"mine/train_{stage}.py") for stage in STAGES]
    assert set().union(*(marked(each, UNWRITTEN) for each in marks)) == set(HINTS)
    assert not any(marked(each, WRONG) or marked(each, RIGHT) & set(HINTS) for each in marks)
    assert (tmp_path / "mine/train_both.py").read_text() == inspect.getsource(SMALL["both"])
    blank = import_script(tmp_path / "mine/train_policy.py")
    assert Path(blank.locate("mini/model")).is_dir() and Path(blank.locate("demo/prompts.txt")).is_file()
    with pytest.raises(UserError, match="nothing is overwritten"):
        exercises.main(exercises.Args(tmp_path / "mine"))


@pytest.mark.parametrize(("text", "words"), [("def f(:", "SyntaxError"), ("x = 1", "is no trainer"), (None, "no such")])
def test_what_is_no_trainer_gets_a_message(text, words, tmp_path):
    if text:
        (tmp_path / "copy.py").write_text(text)
    with pytest.raises(UserError, match=words):
        check.grade(tmp_path / "copy.py")


@pytest.mark.slow
def test_the_core_track_leaves_out_five_functions_and_the_rest_passes(tmp_path):
    exercises.main(exercises.Args(tmp_path / "mine", core=True))
    marks = {}
    for stage in STAGES:
        marks |= check.grade(tmp_path / f"mine/train_{stage}.py")
    core = {"preference_loss", "shape_rewards", "estimate_advantages", "value_loss", "policy_loss"}
    assert marked(marks, UNWRITTEN) == core and not marked(marks, WRONG)
