"""The rules that keep each trainer readable by itself."""

import ast
import graphlib
import re
from dataclasses import asdict

import pytest
from toys import PACKAGE, ROOT, both, policy, reward

from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.runs.discovery import PRESET_LABELS
from lm_human_preference_details.lib.runs.launch import PRESETS

SOURCES = {stage: (PACKAGE / f"train_{stage}_accelerate.py").read_text() for stage in ("reward", "policy")}


def test_twins_are_equal_letter_for_letter():
    twins = [
        [
            section.partition("\n")[2]
            for section in re.split(r"^# ---- ", source, flags=re.M)
            if "in both trainers" in section.split("\n")[0]
        ]
        for source in SOURCES.values()
    ]
    assert twins[0] and twins[0] == twins[1]


@pytest.mark.parametrize("preset", PRESETS)
def test_train_both_has_each_stage_s_preset(preset):
    args = runs.parse_args(both.preset_args, [f"--preset={preset}"])
    assert reward.Args(**both.stage_args(args, args.reward)).label_dataset == reward.preset_args(preset).label_dataset
    for trainer, stage in ((reward, args.reward), (policy, args.policy)):
        assert asdict(trainer.Args(**both.stage_args(args, stage))) == asdict(trainer.preset_args(preset))


@pytest.mark.parametrize(
    ("preset", "lengths", "temperature", "labels", "reward_batch", "reward_lr", "batch", "lr", "kl"),
    [
        ("sentiment", (64, 24, 16), 0.7, 4992, (32, 512), 5e-5, 512, 1e-5, (0.15, 6)),
        ("descriptiveness", (64, 24, 16), 0.7, 4992, (32, 512), 5e-5, 512, 1e-5, (0.15, 6)),
        ("tldr", (500, 75, 55), 0.7, 46000, (16, 128), 2.5e-5, 32, 2e-6, (0.03, None)),
        ("cnndm", (500, 75, 55), 0.5, 46000, (16, 128), 2.5e-5, 32, 2e-6, (0.01, None)),
    ],
)
def test_the_paper_s_presets(preset, lengths, temperature, labels, reward_batch, reward_lr, batch, lr, kl):
    first, second = reward.preset_args(preset), policy.preset_args(preset)
    task, ppo = second.task, second.ppo
    assert (task.query_length, task.response_length, task.truncate_after, task.temperature) == (*lengths, temperature)
    assert (first.label_dataset, first.labels.max_train, first.lr) == (PRESET_LABELS[preset], labels, reward_lr)
    assert (first.batch_size, first.rollout_batch_size) == reward_batch
    assert (ppo.total_episodes, ppo.batch_size, ppo.num_shards, ppo.lr) == (1_000_000, batch, 8, lr)
    assert (second.rewards.kl_coef, second.rewards.kl_target) == kl and ppo.whiten_rewards == (batch == 512)


def test_a_flag_overrides_the_preset_in_either_spelling():
    flags = ["--reward.label_dataset=x.json", "--preset", "tldr", "--task.truncate-token", "13", "--policy.track"]
    args = runs.parse_args(
        both.preset_args, [*flags, "--policy.rewards.kl-target", "4", "--task.penalty-reward-value", "None"]
    )
    assert (args.reward.label_dataset, args.reward.batch_size, args.policy.rewards.kl_target) == ("x.json", 16, 4)
    assert (args.task.truncate_token, args.task.penalty_reward_value) == (13, None)
    assert args.policy.track and not args.reward.track


FLOORS = [
    "lib.messages lib.options lib.protocols mini",
    "lib.data lib.architectures lib.earlier lib.models",
    "lib.checks lib.runs lib.inputs",
    "train_reward_accelerate train_policy_accelerate",
]
FLOORS += ["train_both_accelerate", "extras"]


def imports_of_each_module():
    """Wherever they stand: in a function or under TYPE_CHECKING too."""
    paths = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items() if name != "__init__"}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(PACKAGE.name):
                base = node.module.partition(".")[2]
                inner = (f"{base}.{each.name}".strip(".") for each in node.names)
                found[name] |= {each if each in paths else base for each in inner}
    return found


def test_no_file_imports_from_a_higher_floor_or_in_a_circle():
    def floor(module):
        return max(n for n, names in enumerate(FLOORS) for name in names.split() if f"{module}.".startswith(f"{name}."))

    graph = imports_of_each_module()
    for name, imported in graph.items():
        assert all(floor(other) <= floor(name) for other in imported), name
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_every_link_and_anchor_of_the_docs_leads_somewhere():
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)

    pages = [
        *ROOT.glob("*.md"),
        *(page for name in ("docs", "benchmark", "tests/parity", PACKAGE.name) for page in (ROOT / name).rglob("*.md")),
    ]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor and target.suffix == ".md":
            titles = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in titles], (
                f"{page.name}: {link}"
            )
