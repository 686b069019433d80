"""RLHF that you can watch: Christiano et al. 2017, "Deep reinforcement learning from human preferences".

    python lm_human_preference_details/extras/train_gym.py                     # CartPole, labelled by an oracle
    python lm_human_preference_details/extras/train_gym.py --labeler human     # labelled by you, in a browser

An agent acts, a labeller says which of two clips is better, reward predictors learn to explain those answers, and PPO
follows the predictors. Only the labeller and the log ever see the environment's own reward. See docs/gym.md.

Departures from the paper: PPO in place of TRPO and A2C; the three parts take turns, where the paper runs them side by
side; the predictors have no dropout or weight decay, and do not assume that a tenth of the answers are random.

Shapes: B episodes of T steps, N pairs of clips of L steps, K predictors. "..." is one observation, or one action.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from lm_human_preference_details.extras.labelling import clips as label_clips
from lm_human_preference_details.extras.lib import tensors
from lm_human_preference_details.extras.lib.environments import check_gym_settings, open_environment
from lm_human_preference_details.lib import checks, runs
from lm_human_preference_details.lib.messages import say
from lm_human_preference_details.lib.options import Count, Fraction, Free, NonNegative, Range
from lm_human_preference_details.lib.runs.config import stored_options
from lm_human_preference_details.train_policy_accelerate import seed_for

try:
    import gymnasium as gym
except ImportError:
    raise SystemExit("Error: this script needs gymnasium. Run: pip install -e '.[gym]'") from None

SCORE_ROWS = 8  # of an Atari frame's 84: most games print the score at the top
TALLER_SCORES = {"ALE/CrazyClimber-v5": 18}


@dataclass
class Args:
    """Train an agent from preferences between clips. Pendulum and Atari have defaults of their own."""

    env_id: str = "CartPole-v1"
    """a gymnasium environment, such as Pendulum-v1 or ALE/CrazyClimber-v5"""
    labeler: Literal["oracle", "human", "flipped", "random"] = "oracle"
    """oracle: the clip with the higher true return wins; flipped and random are its controls"""
    num_labels: Count = 300
    """pairs of clips to ask about"""
    total_timesteps: Count = 100_000
    """steps in the environment, rounded up to whole updates"""
    seed: int = 1
    """fixes every random draw"""
    run_dir: Free[str | None] = None
    """where results go, or the run to continue; None: a new folder"""
    port: Free[Annotated[int, Range("from 0 to 65535", lambda x: 0 <= x <= 65535)]] = 8000
    """of the page for --labeler human; if it is taken, a free one is used"""

    episode_length: Count = 200
    """steps in every episode"""
    clip_length: Count = 25
    """steps in a clip"""
    num_rounds: Count = 10
    """rounds of labels, spread evenly over training; the first has a quarter of the labels"""
    num_predictors: Count = 3
    """reward predictors in the ensemble"""
    predictor_steps: Count = 100
    """optimiser steps of each predictor after a round"""
    predictor_batch_size: Count = 32
    """pairs in such a step"""
    predictor_lr: NonNegative = 1e-3
    """the predictors' learning rate"""

    num_episodes: Count = 10
    """episodes in a PPO update"""
    noptepochs: Count = 10
    """passes over them"""
    minibatch_size: Count = 250
    """environment steps in an optimiser step"""
    lr: NonNegative = 1e-3
    """the agent's learning rate in the first update; it falls in a line"""
    gamma: Fraction = 0.95
    """the discount, below 1"""
    lam: Fraction = 0.9
    """GAE's lambda"""
    cliprange: NonNegative = 0.2
    """how far PPO's ratio may move from 1"""
    entropy_coef: NonNegative = 0.01
    """a bonus for staying random: the reward changes under the agent, so it must keep exploring"""

    save_interval: Free[Count | None] = 10
    """updates between checkpoints"""
    exp_name: Free[str] = "train_gym"
    """the experiment's name in W&B"""
    track: Free[bool] = False
    """log to Weights & Biases"""
    wandb_project_name: Free[str | None] = None
    """the W&B project; None: $WANDB_PROJECT, or else lm-human-preference-details"""
    wandb_entity: Free[str | None] = None
    """the W&B team or user"""
    accept_edits: Free[bool] = False
    """continue a run although its code has been edited, and record that"""


ATARI: dict[str, Any] = {"num_labels": 500, "num_rounds": 5, "predictor_batch_size": 4, "predictor_lr": 1e-3}
ATARI |= {"total_timesteps": 120_000, "episode_length": 500, "num_episodes": 8}
ATARI |= {"noptepochs": 3, "lr": 5e-4, "gamma": 0.99, "lam": 0.95}


def default_args(env_id: str = "CartPole-v1", run_dir: str | None = None) -> Args:
    if env_id.startswith("ALE/"):
        stored = stored_options(run_dir, "gym")  # a run that was begun under other defaults keeps them
        return Args(env_id, **{name: stored.get(name, value) for name, value in ATARI.items()})
    return Args(env_id, num_labels=600, total_timesteps=200_000) if env_id.startswith("Pendulum") else Args(env_id)


# ---- 1. Episodes that give nothing away ----
#
# The end of an episode is a reward in disguise. Stock CartPole ends when the pole falls, so any positive reward,
# even one fitted to random labels, teaches the agent to balance. Here every episode lasts exactly T steps.
# Its `lifetime`, the steps up to where it would have ended, serves only to cut clips that a person can judge.


class EndlessCartPole(gym.Wrapper):
    """The pole falls and swings on. The true reward is 1 while it is up and the cart is on screen, else 0."""

    def reset(self, **options: Any) -> Any:
        self.ended, self.lifetime = False, 0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        observation, _, fallen, _, info = self.env.step(action)
        if not self.ended:
            self.ended, self.lifetime = fallen, self.lifetime + 1
        self.set_wrapper_attr("steps_beyond_terminated", None)  # or CartPole warns that its episode is over
        return observation, float(not fallen), False, False, info

    def render(self) -> Any:
        state = self.get_wrapper_attr("state")
        self.set_wrapper_attr("state", np.array([np.clip(state[0], -10, 10), *state[1:]]))  # far out, pygame overflows
        frame = self.env.render()
        self.set_wrapper_attr("state", state)
        return frame


class StandStill(gym.Wrapper):
    """Any other environment shows its last observation once it has ended, and its true reward is then 0.

    The agent is not told whether that is good: like everything else, it is for the labeller to say.
    """

    def reset(self, **options: Any) -> Any:
        self.ended, self.lifetime = False, 0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        reward: Any = 0.0
        if not self.ended:
            self.last, reward, terminated, truncated, _ = self.env.step(action)
            self.ended, self.lifetime = terminated or truncated, self.lifetime + 1
        return self.last, reward, False, False, {}


def make_env(env_id: str) -> gym.Env:
    env = open_environment(env_id)  # with no time limit
    if env_id.startswith("ALE/"):
        noops = 30 if "NOOP" in env.get_wrapper_attr("get_action_meanings")() else 0  # at the start, for variety
        env = gym.wrappers.AtariPreprocessing(env, noop_max=noops)  # every 4th frame, grey, 84 x 84
        # Or a predictor could read the true reward off the screen.
        below_the_score = np.arange(84)[:, None] >= TALLER_SCORES.get(env_id, SCORE_ROWS)
        env = gym.wrappers.TransformObservation(env, lambda frame: frame * below_the_score, env.observation_space)
        env = gym.wrappers.FrameStackObservation(env, 4)
    if isinstance(space := env.action_space, gym.spaces.Box):
        env = gym.wrappers.TransformAction(env, lambda action: np.clip(action, space.low, space.high), space)
    return EndlessCartPole(env) if env_id.startswith("CartPole") else StandStill(env)


# ---- 2. An agent that plays them ----


class Network(nn.Module):
    """Observations (n, ...), and perhaps an action's features (n, A) -> (n, outputs). Data stays on the CPU."""

    def __init__(self, env: Any, outputs: int, action_features: int = 0) -> None:
        super().__init__()
        shape = env.observation_space.shape
        self.pixels = len(shape) == 3
        width = 512 if self.pixels else 64
        if self.pixels:  # the network of Mnih et al. 2015
            sizes = ((shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
            layers = [layer for size in sizes for layer in (nn.Conv2d(*size), nn.ReLU())]
            self.encoder, features = nn.Sequential(*layers, nn.Flatten()), 64 * 7 * 7
        else:
            self.encoder, features = nn.Sequential(nn.Linear(shape[0], width), nn.Tanh()), width
        activation = nn.ReLU() if self.pixels else nn.Tanh()
        self.hidden = nn.Sequential(nn.Linear(features + action_features, width), activation)
        self.head = nn.Linear(width, outputs)

    def forward(self, observations: Tensor, actions: Tensor | None = None) -> Tensor:
        layout = torch.channels_last if self.pixels else torch.preserve_format  # faster convolutions
        x = observations.to(self.head.weight.device, memory_format=layout).float()
        # asinh is linear near 0 and logarithmic far out, which tames the numbers of a runaway cart.
        x = self.encoder(x / 255 if self.pixels else x.asinh())
        if actions is not None:
            x = torch.cat([x, actions.to(x.device)], 1)
        return self.head(self.hidden(x)).cpu()


def action_size(space: Any) -> int:
    return int(space.n) if isinstance(space, gym.spaces.Discrete) else space.shape[0]


class Agent(nn.Module):
    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        size, discrete = action_size(env.action_space), isinstance(env.action_space, gym.spaces.Discrete)
        self.actor, self.critic = Network(env, size), Network(env, 1)
        self.log_std = None if discrete else nn.Parameter(torch.zeros(size))
        for parameter in self.actor.head.parameters():
            nn.init.zeros_(parameter)  # the untrained agent favours no action

    def policy(self, observations: Tensor) -> Distribution:
        output = self.actor(observations)
        if self.log_std is None:
            return Categorical(logits=output, validate_args=False)
        return Independent(Normal(output, self.log_std.exp().cpu(), validate_args=False), 1, validate_args=False)


@dataclass
class Episodes:
    seeds: Tensor  # (B,); a seed and the actions are enough to play an episode again
    observations: Tensor  # (B, T + 1, ...)
    actions: Tensor  # (B, T, ...)
    logprobs: Tensor  # (B, T)


@torch.no_grad()
def play(agent: Agent, envs: list[gym.Env], length: int, seed: int) -> tuple[Episodes, Tensor]:
    """One episode in each environment and, kept apart from them, the true rewards (B, T)."""
    torch.manual_seed(seed)
    seeds = torch.randint(2**31, (len(envs),))
    observations = [torch.tensor(np.stack([env.reset(seed=int(s))[0] for env, s in zip(envs, seeds, strict=True)]))]
    actions, logprobs, true_rewards = [], [], []
    for _ in range(length):
        policy = agent.policy(observations[-1])
        actions.append(policy.sample())
        logprobs.append(policy.log_prob(actions[-1]))
        results = [env.step(action) for env, action in zip(envs, actions[-1].numpy(), strict=True)]
        observations.append(torch.tensor(np.stack([result[0] for result in results])))
        true_rewards.append([float(result[1]) for result in results])
    episodes = Episodes(seeds, *(torch.stack(column, 1) for column in (observations, actions, logprobs)))
    checks.check_finite("an observation", episodes.observations.sum((0, 1)))
    return episodes, torch.tensor(true_rewards).T


# ---- 3. Predict rewards ----


class Predictor(nn.Module):
    """r(o, a), one member of the ensemble."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        self.space: Any = env.action_space
        self.network = Network(env, 1, action_size(self.space))
        # Of its rewards on all the clips asked about. As a Parameter, it is kept in checkpoints.
        self.mean_and_std = nn.Parameter(torch.tensor([0.0, 1.0]), requires_grad=False)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """(n, L, ...) -> (n, L)"""
        if isinstance(self.space, gym.spaces.Discrete):
            actions = F.one_hot(actions, action_size(self.space)).float()
        else:  # as the environment takes them
            actions = actions.clamp(torch.tensor(self.space.low).float(), torch.tensor(self.space.high).float())
        return self.network(observations.flatten(0, 1), actions.flatten(0, 1)).view(len(actions), -1)

    @torch.no_grad()
    def predict(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The same, about a thousand steps at a time."""
        size = math.ceil(1000 / actions.shape[1])
        return torch.cat([self(*part) for part in zip(observations.split(size), actions.split(size), strict=True)])


def learned_reward(predictors: list[Predictor], rewards: Tensor) -> Tensor:
    """Comparisons fix no offset, and each predictor has its own scale: standardise, then average. -> (B, T)"""
    mean, std = torch.stack([predictor.mean_and_std.cpu() for predictor in predictors]).T[..., None, None]
    return ((rewards - mean) / std).mean(0)  # rewards: (K, B, T)


# ---- 4. Ask about the pairs of clips on which the predictors disagree ----


@dataclass
class Pairs:
    observations: Tensor  # (N, 2, L, ...)
    actions: Tensor  # (N, 2, L, ...)
    # The rest is for the labeller alone: to compare the clips, or to film them.
    true_returns: Tensor  # (N, 2)
    seeds: Tensor  # (N, 2)
    starts: Tensor  # (N, 2)
    episode_actions: Tensor  # (N, 2, T, ...)


def label_schedule(args: Args, num_updates: int) -> dict[int, int]:
    """{update: new labels}. A quarter come first; the rest at a rate that falls as 1 / (time + a constant)."""
    rounds = min(args.num_rounds, num_updates)
    # The share asked by time t, from 0 to 1. The logarithm is the integral of the rate, 1 / (t + 1/3).
    shares = 0.25 + 0.75 * np.log2(np.linspace(1, 4, rounds)) / 2 if rounds > 1 else np.ones(1)
    counts = np.diff(np.ceil(shares * args.num_labels), prepend=0)
    return {number * num_updates // rounds: int(count) for number, count in enumerate(counts) if count}


def watchable_steps(envs: list[gym.Env], L: int) -> Tensor:
    """In how many of each episode's first steps a person's clip may start. (B,)

    Most of an untrained agent's episode comes after its end: an empty track, or a still picture. The oracle calls
    such pairs a tie at no cost, but they waste a person's few answers. So half of a clip comes before the end.
    """
    return torch.tensor([max(1, env.get_wrapper_attr("lifetime") - L // 2) for env in envs])


def choose_pairs(
    episodes: Episodes,
    rewards: Tensor,
    true_rewards: Tensor,
    count: int,
    L: int,
    first: bool,
    watchable: Tensor | None,
) -> Pairs:
    """Of ten times as many random pairs, those whose predicted winner varies most. `rewards` is (K, B, T)."""
    _, B, T = rewards.shape
    candidates = count if first else 10 * count  # untrained predictors have no opinion worth asking about
    rows, starts = torch.randint(B, (candidates, 2)), torch.randint(T - L + 1, (candidates, 2))
    if watchable is not None:
        starts %= watchable[rows]
    steps = starts[..., None] + torch.arange(L)  # (candidates, 2, L)
    returns = rewards[:, rows[..., None], steps].sum(-1)  # (K, candidates, 2)
    chance_that_first_wins = returns.softmax(-1)[..., 0]  # (K, candidates)
    disagreement = chance_that_first_wins.var(0, correction=0)
    chosen = disagreement.argsort(descending=True, stable=True)[:count]
    rows, clips = rows[chosen], (rows[chosen, :, None], steps[chosen])
    for_labeller = true_rewards[clips].sum(-1), episodes.seeds[rows], starts[chosen], episodes.actions[rows]
    return Pairs(episodes.observations[clips], episodes.actions[clips], *for_labeller)


def synthetic_labels(true_returns: Tensor, labeler: str, seed: int) -> Tensor:
    """The paper's mu(1): 1 if the first clip is better, 0 if the second is, 0.5 for a tie. (N, 2) -> (N,)"""
    if labeler == "random":
        return torch.tensor([float(seed_for(seed, "label", n) % 2) for n in range(len(true_returns))])
    oracle = (true_returns[:, 0] - true_returns[:, 1]).sign() / 2 + 0.5
    return 1 - oracle if labeler == "flipped" else oracle


def film(env: gym.Env, seed: Tensor, actions: Tensor, start: int = 0) -> Iterator[Any]:
    """Play an episode again, and draw only the steps from `start` on."""
    env.reset(seed=int(seed))
    for t, action in enumerate(actions.numpy()):
        env.step(action)
        if t >= start:
            yield env.render()


def human_labels(pairs: Pairs, env: gym.Env, page: label_clips.Page) -> Tensor:
    """As `synthetic_labels`, and NaN for "can't tell". It waits until every pair has an answer."""

    def clips(n: int) -> Iterator[Iterator[Any]]:
        for seed, start, actions in zip(pairs.seeds[n], pairs.starts[n], pairs.episode_actions[n], strict=True):
            yield film(env, seed, actions[: start + pairs.actions.shape[2]], int(start))

    mu = {0: 1.0, 1: 0.0, "tie": 0.5, "cant_tell": math.nan}
    return torch.tensor([mu[choice] for choice in page.ask(len(pairs.seeds), clips)])


# ---- 5. Fit the predictors to the labels ----


def preference_loss(rewards: Tensor, labels: Tensor) -> Tensor:
    """Equation 1 of the paper (Bradley-Terry): a clip wins with probability exp(its summed reward) / (both clips').

    Only the difference of the two sums counts, so a constant added to every reward changes nothing. (N, 2, L), (N,)
    """
    logprobs = rewards.sum(2).log_softmax(1)  # (N, 2)
    return -(labels * logprobs[:, 0] + (1 - labels) * logprobs[:, 1]).mean()


def fit_predictor(
    predictor: Predictor, pairs: Pairs, labels: Tensor, optimizer: torch.optim.Adam, args: Args, number: int
) -> dict[str, Tensor]:
    # Each predictor has its own resample of the labels, so that they disagree where labels are few. A pair occurs
    # in it a Poisson number of times: unlike drawing N of N, that stays the same when later rounds add more.
    copies = np.random.default_rng(seed_for(args.seed, "bootstrap", number)).poisson(1, len(labels))
    resample = torch.repeat_interleave(torch.tensor(copies) * ~labels.isnan())
    for _ in range(args.predictor_steps if len(resample) else 0):
        rows = resample[torch.randint(len(resample), (args.predictor_batch_size,))]
        rewards = predictor(pairs.observations[rows].flatten(0, 1), pairs.actions[rows].flatten(0, 1))
        descend(preference_loss(rewards.unflatten(0, (-1, 2)), labels[rows]), predictor, optimizer)

    rewards = predictor.predict(pairs.observations.flatten(0, 1), pairs.actions.flatten(0, 1)).unflatten(0, (-1, 2))
    predictor.mean_and_std.copy_(torch.stack([rewards.mean(), rewards.std(correction=0) + 1e-6]))
    answered, decided = ~labels.isnan(), (labels == 0) | (labels == 1)
    first_wins = rewards[:, 0].sum(1) > rewards[:, 1].sum(1)
    return {
        "train/loss": preference_loss(rewards[answered], labels[answered]),
        "train/accuracy": (first_wins == labels)[decided].float().mean(),
    }


def held_out_accuracy(rewards: Tensor, true_rewards: Tensor, L: int) -> Tensor:
    """Cut new episodes (B, T) into clips. Of the pairs whose true returns differ, the share that is ranked rightly."""
    predicted, true = (each.unfold(1, L, L).sum(2).flatten() for each in (rewards, true_rewards))
    return ((predicted[:, None] - predicted).sign() / 2 + 0.5)[true[:, None] > true].mean()


def descend(loss: Tensor, network: nn.Module, optimizer: torch.optim.Adam) -> None:
    """One step of `network`. The optimiser skips the others, which have no gradient."""
    loss.backward()
    checks.check_finite("the gradient", nn.utils.clip_grad_norm_(network.parameters(), 0.5))
    optimizer.step()
    optimizer.zero_grad()


def mean_of(stats: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([entry[name] for entry in stats]).mean() for name in stats[0]}


# ---- 6. Improve the agent with PPO ----


@torch.no_grad()
def estimate_advantages(agent: Agent, episodes: Episodes, rewards: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation: advantages and returns, (B, T) like the rewards."""
    # The clock stops an episode, the world does not: the last observation has a value like any other.
    values = torch.stack([agent.critic(observations).squeeze(1) for observations in episodes.observations])
    # Scaled by 1 - gamma, a value is an average reward, and of a size that the critic learns quickly.
    advantages = (1 - args.gamma) * rewards + args.gamma * values[:, 1:] - values[:, :-1]
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += args.gamma * args.lam * advantages[:, t + 1]
    whitened = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    return whitened, advantages + values[:, :-1]


def ppo_update(
    agent: Agent, episodes: Episodes, rewards: Tensor, optimizer: torch.optim.Adam, args: Args
) -> dict[str, Tensor]:
    advantages, returns = estimate_advantages(agent, episodes, rewards, args)
    stats = []
    for _ in range(args.noptepochs):
        for flat in torch.randperm(rewards.numel()).split(args.minibatch_size):
            steps = flat // rewards.shape[1], flat % rewards.shape[1]
            observations = episodes.observations[steps]
            policy = agent.policy(observations)
            ratio = (policy.log_prob(episodes.actions[steps]) - episodes.logprobs[steps]).exp()
            clipped = ratio.clamp(1 - args.cliprange, 1 + args.cliprange)
            policy_loss = torch.maximum(-advantages[steps] * ratio, -advantages[steps] * clipped).mean()
            value_loss = 0.5 * F.mse_loss(agent.critic(observations).squeeze(1), returns[steps])
            entropy = policy.entropy().mean()
            descend(policy_loss + value_loss - args.entropy_coef * entropy, agent, optimizer)
            logged = {"loss/policy": policy_loss, "loss/value": value_loss, "policy/entropy": entropy}
            logged["policy/clipfrac"] = (ratio != clipped).float().mean()
            stats.append({f"ppo/{name}": value.detach() for name, value in logged.items()})
    return mean_of(stats)


# ---- The algorithm ----


def make_networks(env: gym.Env, args: Args, device: torch.device) -> tuple[Agent, list[Predictor], nn.Module]:
    """The agent, the predictors, and one module that holds them all."""
    torch.manual_seed(seed_for(args.seed, "weights"))
    agent, predictors = Agent(env), [Predictor(env) for _ in range(args.num_predictors)]
    return agent, predictors, nn.ModuleDict({"agent": agent, "predictors": nn.ModuleList(predictors)}).to(device)


def predict_rewards(predictors: list[Predictor], episodes: Episodes) -> Tensor:
    """(K, B, T)"""
    return torch.stack([each.predict(episodes.observations[:, :-1], episodes.actions) for each in predictors])


def save_film(run: runs.Run, name: str, agent: Agent, env: gym.Env, args: Args) -> None:
    episodes, true_rewards = play(agent, [env], args.episode_length, seed_for(args.seed, "film"))
    tensors.save_file(run, name, label_clips.gif(film(env, episodes.seeds[0], episodes.actions[0])))
    say(f"An episode with a true return of {true_rewards.sum():.0f} is in {run.dir / name}")


def train(args: Args) -> Path:
    """Train, or continue to, and return the folder of the weights."""
    accelerator = runs.connect(single_process=True)
    args = check_gym_settings(args)
    envs = [make_env(args.env_id) for _ in range(args.num_episodes)]
    with runs.Run("gym", args, accelerator) as run, label_clips.Page(run) as page:
        if run.finished:
            return run.model_dir
        agent, predictors, networks = make_networks(envs[0], args, accelerator.device)
        groups = [{"params": networks.get_submodule(name).parameters()} for name in ("agent", "predictors")]
        optimizer = torch.optim.Adam(groups, lr=args.predictor_lr, eps=1e-5, fused=True)
        run.start(networks, optimizer)

        steps_in_update = args.num_episodes * args.episode_length
        num_updates = math.ceil(args.total_timesteps / steps_in_update)
        schedule = label_schedule(args, num_updates)
        for update in run.steps(num_updates):
            optimizer.param_groups[0]["lr"] = args.lr * (1 - update / num_updates)
            episodes, true_rewards = play(agent, envs, args.episode_length, seed_for(args.seed, "play", update))
            stats: dict[str, Any] = {"true_return": true_rewards.sum(1).mean()}

            if update in schedule:  # a round of labels. The first, on the untrained agent's clips, is the pretraining.
                rewards, L = predict_rewards(predictors, episodes), args.clip_length
                watchable = watchable_steps(envs, L) if args.labeler == "human" else None
                new = choose_pairs(episodes, rewards, true_rewards, schedule[update], L, update == 0, watchable)
                so_far = [u for u in schedule if u <= update]
                pairs = Pairs(**tensors.accumulate(run, "clips", so_far, vars(new)))
                if args.labeler == "human":
                    labels = human_labels(pairs, envs[0], page)
                else:
                    labels = synthetic_labels(pairs.true_returns, args.labeler, args.seed)
                fits = [fit_predictor(each, pairs, labels, optimizer, args, k) for k, each in enumerate(predictors)]
                stats |= mean_of(fits) | {"labels": (~labels.isnan()).sum()}
                del new, pairs  # on Atari, a good part of the memory

            rewards = learned_reward(predictors, predict_rewards(predictors, episodes))  # (B, T)
            if update not in schedule:  # no label has come from these episodes
                stats["test/accuracy"] = held_out_accuracy(rewards, true_rewards, args.clip_length)
            stats |= ppo_update(agent, episodes, rewards, optimizer, args) | {"learned_return": rewards.sum(1).mean()}
            run.log(update, stats | {"elapsed/timesteps": (update + 1) * steps_in_update})
            run.end_step(update, {})

        save_film(run, "before.gif", make_networks(envs[0], args, accelerator.device)[0], envs[0], args)
        save_film(run, "after.gif", agent, envs[0], args)
        tensors.save_weights(run, networks)
        return run.model_dir


if __name__ == "__main__":
    runs.main(train, Args, lambda given: default_args(given.env_id, given.run_dir))
