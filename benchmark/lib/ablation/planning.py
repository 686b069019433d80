"""Arms -> plans. Whatever cannot take effect is refused here, before any training."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lib.ablation.arms import BASE, Arm, changed_files
from lib.launching.flags import Flag, preset_in, small_preset, with_bundled_path
from lib.launching.plans import TRAINED_MODEL, Plan, Request, Tier, check_accepted, is_accepted, make_plan
from lib.launching.snapshots import Code
from lib.launching.training import CORES
from lm_human_preference_details.lib.messages import UserError

EVAL_DATASET = "policy.eval_dataset"


def shared_flags(flags: list[Flag], tier: Tier, ours: Code) -> list[Flag]:
    """Those for all arms. The small scripts know no preset and no --policy.eval-dataset, which is for measuring."""
    if tier == "full":
        return flags
    preset = small_preset(preset_in(flags), ours.package)
    return preset + [flag for flag in flags if not flag.sets("preset", EVAL_DATASET)]


def plan_arms(arms: list[Arm], codes: dict[str, Code], flags: list[Flag], tier: Tier, processes: int) -> list[Plan]:
    """The first arm is the base."""
    shared = shared_flags(flags, tier, codes[BASE])
    requests = [Request(arm.name, tier, codes[arm.name], shared, arm.flags) for arm in arms]
    with ThreadPoolExecutor(CORES) as pool:
        plans = list(pool.map(lambda request: make_plan(request, processes), requests))
    base, *others = plans
    check_shared_flags(shared, plans)
    for plan in others:
        if plan.inputs["policy: base_model"] != base.inputs["policy: base_model"]:
            check_same_name(plan, base)
        if can_share_reward_model(plan, base):
            plan.shares_reward_model = True
            plan.leave_out_reward_stage()
    return plans


def check_same_name(plan: Plan, base: Plan) -> None:
    """Of the base model, where its content differs or cannot be told."""
    if plan.all_options["base_model"] != base.all_options["base_model"]:
        raise UserError(f"{plan.name} has another --base-model, and arms are compared by their KL from the same one.")


def check_shared_flags(flags: list[Flag], plans: list[Plan]) -> None:
    """One that our scripts take is for every arm. Any other is for the arms that have its option, and one must."""
    base = plans[0]
    for flag in flags:
        concerned = [plan for plan in plans if "reward" in plan.options or not flag.is_for_reward_stage]
        if is_accepted(flag, base):
            for plan in concerned:
                check_accepted(plan, [flag])
        elif flag.is_typed and not any(is_accepted(flag, plan) for plan in concerned):
            check_accepted(base, [flag])


def can_share_reward_model(plan: Plan, base: Plan) -> bool:
    """It can if the two would train the same one."""
    if "reward" not in plan.options or plan.options["reward"] != base.options.get("reward"):
        return False
    if plan.tier == "small":
        return plan.commands["reward"][0] == base.commands["reward"][0]
    edited = changed_files(Path(base.code.package), Path(plan.code.package))
    return edited <= {"train_policy_accelerate.py"}


def plan_dpo(beta: float, base: Plan, flags: list[Flag], processes: int) -> Plan:
    """On the base's labels, and at PPO's learning rate."""
    shared = [Flag(["--preset", preset_in(flags)]), *shared_flags(flags, base.tier, base.code)]
    if base.tier == "small":
        shared = [with_bundled_path(flag, base.code.package) for flag in shared]
    own = [
        Flag(["--dpo.beta", str(beta)]),
        Flag(["--dpo.lr", str(base.all_options["policy.ppo.lr"])]),
    ]
    return make_plan(Request(f"dpo-{beta}", "dpo", base.code, shared, own), processes)


def vary(base: Plan, name: str, changes: dict[str, float | None]) -> Plan:
    """The base's PPO again, on the base's reward model, with other values for these of its options."""
    if base.all_options["policy.snapshot_interval"]:  # Only its end is a point of the curve.
        changes = changes | {"snapshot_interval": None}
    flags = [f"--{option.replace('_', '-')}={value}" for option, value in changes.items()]
    options = {f"policy.{option}": value for option, value in changes.items()}
    return Plan(
        name=name,
        tier=base.tier,
        code=base.code,
        commands={"policy": base.commands["policy"] + flags},
        options={"policy": base.options["policy"] | options},
        accepted=base.accepted,
        inputs=base.inputs,
        files=base.files,
        commits=base.commits,
        shares_reward_model=not base.all_options[TRAINED_MODEL],
    )
