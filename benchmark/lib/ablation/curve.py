"""The base's curve of reward against KL. An arm is compared with it at the arm's own KL."""

from collections.abc import Sequence

from lib.ablation.planning import vary
from lib.launching.plans import Plan
from lm_human_preference_details.lib.messages import UserError


def has_penalty(base: Plan) -> bool:
    """If not, no target can act, and the base's snapshots are its curve."""
    return base.all_options["policy.rewards.kl_coef"] > 0


def plan_curve(base: Plan, targets: Sequence[float]) -> list[Plan]:
    """The base again, allowed less KL and more."""
    if not has_penalty(base):
        if targets:
            raise UserError(
                "--kl-targets would have no effect, as the base has no KL penalty to steer. Its snapshots are its "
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
