"""The base's curve of reward against KL. An arm is compared with it at the arm's own KL."""

import json
import math
from collections.abc import Sequence
from statistics import mean

from lib.ablation.arms import BASE
from lib.ablation.figures import Results
from lib.ablation.planning import vary
from lib.launching.plans import Plan
from lib.launching.runs import Run
from lm_human_preference_details.lib.messages import UserError

NEAR = 2  # An arm is judged only if its KL is within this factor of a measured point's.
TINY_KL = 0.05  # Below this, a policy is as good as the untrained one.


def has_penalty(base: Plan) -> bool:
    """If not, no target can act, and the base's snapshots are its curve."""
    return base.all_options["policy.rewards.kl_coef"] > 0


def plan_curve(base: Plan, targets: Sequence[float]) -> list[Plan]:
    """The base again, allowed less KL and more."""
    if not has_penalty(base):
        if targets:
            raise UserError(
                "--kl-targets would have no effect, as the control has no KL penalty to steer. Its snapshots are its "
                "curve, so give --policy.snapshot-interval. To take it further, raise --policy.ppo.total-episodes."
            )
        return []
    if targets:
        return [vary(base, f"kl-target-{target:g}", {"rewards.kl_target": target}) for target in targets]
    beta = base.all_options["policy.rewards.kl_coef"]
    target = base.all_options["policy.rewards.kl_target"]
    plans = []
    for factor in (0.5, 2):
        changes = {"rewards.kl_coef": beta / factor, "rewards.kl_target": target and target * factor}
        plans.append(vary(base, f"kl-x{factor}", changes))
    return plans


def describe_point(plan: Plan) -> str:
    """What sets a run of the curve apart from the base."""
    options = plan.all_options
    if not has_penalty(plan):
        return f"only {options['policy.ppo.total_episodes']} episodes"
    if target := options["policy.rewards.kl_target"]:
        return f"KL target {target:g}"
    return f"beta fixed at {options['policy.rewards.kl_coef']:g}"


def is_near(kl: float, other: float, factor: float = NEAR) -> bool:
    """Between points that are further apart, a straight line is too poor a guess at the curve."""
    return max(kl, other) <= max(TINY_KL, factor * min(kl, other))


def plan_missing_points(base: Plan, results: Results, runs: list[Run]) -> list[Plan]:
    """For the arms that have ended far from every point of the curve, the base again, aimed at their KL."""
    points = {BASE: results[BASE], **results[BASE]["curve"]}
    reached = {name: mean(point["kl"]) for name, point in points.items()}
    aims: list[float] = []
    for kl in sorted(mean(arm["kl"]) for arm in results.values()):
        has_point = any(is_near(kl, other) for other in reached.values())
        has_aim = any(is_near(kl, aim, factor=1.5) for aim in aims)  # A run may miss its aim.
        if math.isfinite(kl) and not has_point and not has_aim:
            aims.append(kl)
    if has_penalty(base):
        plans = [with_fixed_beta(base, aim, reached, runs) for aim in aims]
    else:
        plans = [stopped_early(base, aim, runs) for aim in aims if aim < reached[BASE]]
    tried = {run.plan.name for run in runs}
    return list({plan.name: plan for plan in plans if plan.name not in tried}.values())


def with_fixed_beta(base: Plan, aim: float, reached: dict[str, float], runs: list[Run]) -> Plan:
    """A target would not do, since beta moves too slowly to reach a far one. On mini, the KL goes about as 1 / beta."""
    trained = {run.plan.name for run in runs if run.plan.code is base.code}
    kls = {name: max(kl, TINY_KL) for name, kl in reached.items() if name in trained}
    nearest = min(kls, key=lambda name: abs(math.log(kls[name] / aim)))
    last_betas = [logged(run, "objective/kl_coef")[-1] for run in runs if run.plan.name == nearest]
    if aim > max(kls.values()):
        aim *= 1.5  # The curve must reach past every seed of the arm.
    beta = float(f"{mean(last_betas) * kls[nearest] / aim:.2g}")
    return vary(base, f"fixed-beta-{beta:g}", {"rewards.kl_coef": beta, "rewards.kl_target": None})


def stopped_early(base: Plan, aim: float, runs: list[Run]) -> Plan:
    """With no penalty, only less training gives less KL. As the learning rate falls to zero, an update counts half."""
    updates_to_aim = []
    for run in runs:
        if run.plan is base:
            kls = logged(run, "objective/kl")
            updates_to_aim.append(next((update for update, kl in enumerate(kls) if kl >= aim), len(kls)))
    updates = max(1, round(2 * mean(updates_to_aim)) - 1)
    episodes = updates * base.all_options["policy.ppo.batch_size"]
    return vary(base, f"only-{episodes}-episodes", {"ppo.total_episodes": episodes})


def logged(run: Run, metric: str) -> list[float]:
    return [json.loads(line)[metric] for line in run.metrics()]
