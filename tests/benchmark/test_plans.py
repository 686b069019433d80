"""Every flag reaches the run that it was written for, or ablate.py refuses before any training."""

import difflib
import inspect
import shutil
from pathlib import Path

import ablate
import pytest
from lib.launching import ask, plans
from lib.launching.plans import Request
from toys import policy, small_policy

from lm_human_preference_details.lib.messages import UserError

OWN_OPTION = ("    gamma: ", "    ent_coef: float = 0.0\n    gamma: ")


class Planned(Exception):
    pass


@pytest.fixture
def planned(monkeypatch):
    """Give the commands of each arm's first seed. The small scripts are asked in this process, which is faster."""

    def ask_here(request: Request, flags, processes, reads_data, ask_there=plans.ask):
        if request.tier != "small":
            return ask_there(request, flags, processes, reads_data)
        flags = [{"words": each.words, "option_names": each.option_names} for each in flags]
        question = {"copies": request.code.copies, "flags": flags, "processes": processes, "reads_data": reads_data}
        try:
            return ask.ask_small(question | {"scratch": "scratch"})
        except SystemExit as error:
            raise UserError(str(error)) from None

    def train(runs, *_):
        raise Planned({run.plan.name: [" ".join(command) for command in run.commands] for run in reversed(runs)})

    def run(*argv):
        with pytest.raises(Planned) as found:
            ablate.main(list(map(str, argv)))
        return found.value.args[0]

    monkeypatch.setattr(plans, "ask", ask_here)
    monkeypatch.setattr("lib.ablation.planning.CORES", 1)
    monkeypatch.setattr("sys.path", list(ablate.sys.path))
    monkeypatch.setattr(ablate, "train", train)
    Path("mine.py").write_text(inspect.getsource(small_policy).replace(*OWN_OPTION))
    return run


MINI = ("--", "--preset", "mini")


def test_a_copy_s_own_option_can_be_swept(planned, capsys):
    arms = ["weak=mine.py --policy.ppo.ent-coef 1", "strong=mine.py --policy.ppo.ent_coef=5"]
    commands = planned("--flag-arms", *arms, "few=--reward.labels.num-train 64", *MINI)
    (weak,), (strong,) = commands["weak"], commands["strong"]
    assert "mine.py" in weak and "--ppo.ent-coef 1" in weak and "--ppo.ent_coef=5" in strong
    assert "--rewards.trained-model=runs/ablation/base/seed1/reward/model" in strong
    assert len(commands["few"]) == 2 and "ent" not in commands["base"][1].split("mini")[-1]
    assert "| strong | mine.py | --policy.ppo.ent-coef 5.0 | the control's |" in capsys.readouterr().out


def test_a_language_model_is_no_reward_model(planned):
    flags = [*MINI, "--policy.rewards.trained-model"]
    model = shutil.copytree(small_policy.locate("mini/model"), "old")
    with pytest.raises(UserError, match="wrong kind of model"):
        planned("--scripts", "mine.py", *flags, model)


def test_a_given_reward_model_reaches_the_base_the_arms_and_the_curve(planned, toy):
    flags = ["--", *toy.small_flags("policy", ...)]
    flags = [flag.replace("--ppo", "--policy.ppo").replace("--rewards", "--policy.rewards") for flag in flags]
    commands = planned("--scripts", "mine.py", *flags)
    assert set(commands) == {"base", "mine", "kl-x0.5", "kl-x2"}
    for (command,) in commands.values():
        assert command.count("--rewards.trained-model") == 1 and f"={toy.reward_model} " in command
    with pytest.raises(UserError, match=r"--reward\.lr would have no effect"):
        planned("--scripts", "--flag-arms", "fast=--reward.lr 1", *flags)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--scripts", "mine.py", "--flag-arms", "a=--policy.ppo.ent-coef 5", *MINI], "a have no option --policy.ppo"),
        (["--scripts", "mine.py", *MINI, "--policy.ppo.typo", "5"], "no option --policy.ppo.typo"),
        (["--scripts", *MINI, "--lr", "5"], "no option --lr"),
        (["--scripts", "--flag-arms", "a=--policy.rewards.trained-model none", *MINI], "none holds no model"),
        (["--scripts", "--flag-arms", "a=--reward.labels.num-train 4096", *MINI], "has 2548 labels"),
        (["--scripts", "--flag-arms", "a=--policy.ppo.batch-size 3", *MINI], "must be 8 or more"),
        (["--scripts", "--flag-arms", "a=--policy.eval-dataset b.txt", *MINI], "no option --policy.eval-dataset"),
        (["--scripts", *MINI, "--policy.eval-dataset", "none.txt"], "no such file"),
        (["--scripts", "--true-reward", "none:f", *MINI], "could not be imported"),
        (["--scripts", "--kl-targets", "100", *MINI, "--policy.rewards.kl-coef", "0"], "would have no effect"),
        (["--scripts", "--flag-arms", "kl-x2=--policy.ppo.lr 1", *MINI], "the same name"),
        (["--scripts", "--", "--preset", "custom"], "no preset custom"),
        (["--details", "99"], "no detail 99"),
        (["--variants", "ppo2"], "none of ours: grpo, rloo"),
        (["--scripts", "a.py", "--details", "1"], "Give one kind"),
        (["--flag-arms", "a=mine.py", "--details", "1"], "Give one kind"),
        (["--flag-arms", "fast"], "NAME="),
        (["--flag-arms", "a=--seed 1"], "All arms share"),
        (["--flag-arms", "a=--reward.lr 1", "--flag-arms", "b=--reward.lr 2"], "given twice"),
        (["--scripts", "--true-reward", "json:dumps", *MINI], "--true-reward raised TypeError"),
        (["--best-of", "0"], "above 0"),
        (["--", "--seed=1"], "Use --seeds"),
    ],
)
def test_what_cannot_take_effect_is_refused(argv, message, planned):
    with pytest.raises(UserError, match=message):
        planned(*argv)


def test_a_copy_that_lacks_a_flag_for_all_arms_or_does_not_start_is_refused(planned):
    Path("bare.py").write_text(inspect.getsource(small_policy).replace("    vf_coef: float", "    weight: float"))
    with pytest.raises(UserError, match=r"bare have no option --policy\.ppo\.vf-coef"):
        planned("--scripts", "bare.py", *MINI, "--policy.ppo.vf-coef", "1")
    Path("typo.py").write_text("def f(:")
    with pytest.raises(UserError, match="SyntaxError"):
        planned("--scripts", "mine.py", "typo.py", *MINI)


def test_an_arm_with_another_base_model_is_refused(planned):
    shutil.copytree(small_policy.locate("mini/model"), Path("other")).joinpath("notes.txt").touch()
    with pytest.raises(UserError, match="another --base-model"):
        planned("--scripts", "--flag-arms", "a=--base-model other", *MINI)


def test_the_demo_is_judged_by_the_classifier_that_made_its_labels(planned, monkeypatch):
    methods = []
    choose = ablate.choose_method
    monkeypatch.setattr(ablate, "choose_method", lambda *x: methods.append(choose(*x)) or methods[0])
    planned("--scripts", "--", "--preset", "demo")
    assert methods[0].classifier.endswith("sst-2-english") and methods[0].queries.endswith("unseen_prompts.txt")


def write_diff(name, ours, theirs):
    source = inspect.getsource(policy)
    lines = [text.splitlines(True) for text in (source, source.replace(ours, theirs))]
    Path(name).write_text("".join(difflib.unified_diff(*lines, "train_policy_accelerate.py", "mine.py")))


def test_an_option_that_a_diff_adds_goes_to_that_arm_alone(planned):
    write_diff("bonus.diff", *OWN_OPTION)
    commands = planned("--variants", "bonus.diff", *MINI, "--policy.ppo.ent-coef", "2")
    assert "--ppo.ent-coef 2" in commands["bonus"][0] and "ent-coef" not in commands["base"][0]


@pytest.mark.slow
def test_the_full_scripts_refuse_before_training_too(planned):
    write_diff("fast.diff", "lr: NonNegative = 1e-5", "lr: NonNegative = 1e-2")
    with pytest.raises(UserError, match=r"changes the default of --policy\.ppo\.lr"):
        planned("--variants", "fast.diff", *MINI)
    with pytest.raises(UserError, match="has 1209 labels"):
        planned("--flag-arms", "many=--reward.labels.num-train 2048", "--", "--preset", "demo")
    with pytest.raises(UserError, match="could not load the model"):
        planned("--flag-arms", "old=--policy.rewards.trained-model ./none", *MINI)
