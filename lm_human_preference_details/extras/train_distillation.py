"""Algorithm distillation: Laskin et al. 2022, "In-context reinforcement learning with algorithm distillation".

    python lm_human_preference_details/extras/train_distillation.py                        # bandits
    python lm_human_preference_details/extras/train_distillation.py --format language      # the same, as text
    python lm_human_preference_details/extras/train_distillation.py --source runs/NAME     # a run with --save-rollouts

A source learner solves many tasks, each from scratch. A transformer learns to predict its next action from its history
so far. To do that well it must predict the learning too: so with frozen weights, on a task that it has never seen, its
own actions improve as its context fills. See docs/distillation.md.

Departures from the paper: Thompson sampling and Q-learning in place of UCB and A3C; fewer arms and a smaller room; a
context is one whole subsampled history, not a window on it; a step is one token, or some lines of text; rewards and
states are predicted too.

Shapes: B histories of T steps, A actions, D the transformer's width.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from numpy.random import Generator
from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import AutoModelForCausalLM, DynamicCache, GPT2Config, GPT2LMHeadModel

from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.extras.lib import distillation, tensors
from lm_human_preference_details.extras.lib.policy_runs import PolicyRun, run_by_run
from lm_human_preference_details.lib import checks, data, runs
from lm_human_preference_details.lib.options import Count, Free, NonNegative


@dataclass
class Args:
    """Distil a learning algorithm into a transformer. Each source and format has defaults of its own."""

    source: list[str] = field(default_factory=lambda: ["bandit"])
    """bandit, darkroom, or the folders of PPO runs made with --save-rollouts"""
    format: Literal["rl", "language"] = "rl"
    """rl: a token for each step; language: the history as text, which is the one format for run folders"""
    base_model: str | None = None
    """for the language format: a causal language model to start from; None: a small GPT-2 from scratch"""
    seed: int = 1
    """fixes every random draw"""
    run_dir: Free[str | None] = None
    """where results go, or the run to continue; None: a new folder"""

    num_histories: Count = 20_000
    """learning histories to train on"""
    history_length: Count = 40
    """steps in a history, after subsampling"""
    num_tasks: Count = 500
    """fresh tasks in the evaluation"""
    num_layers: Count = 2
    """of a transformer made from scratch"""
    width: Count = 64
    """of that transformer; a multiple of 16, the width of a head"""
    num_steps: Count = 500
    """optimiser steps"""
    batch_size: Count = 64
    """histories in a step"""
    lr: NonNegative = 3e-3
    """the learning rate falls in a line from this, after a warm-up over a tenth of the steps"""

    save_interval: Free[Count | None] = 100
    """steps between checkpoints"""
    exp_name: Free[str] = "train_distillation"
    """the experiment's name in W&B"""
    track: Free[bool] = False
    """log to Weights & Biases"""
    wandb_project_name: Free[str | None] = None
    """the W&B project; None: $WANDB_PROJECT, or else lm-human-preference-details"""
    wandb_entity: Free[str | None] = None
    """the W&B team or user"""
    accept_edits: Free[bool] = False
    """continue a run although its code has been edited, and record that"""


def default_args(given: Args) -> Args:
    """The defaults that suit the source, format and base model of `given`."""
    args = Args(given.source, given.format, given.base_model)
    if given.source == ["darkroom"]:
        args = replace(args, num_histories=4000, history_length=120, num_tasks=200, num_steps=2000, batch_size=32)
    elif given.source != ["bandit"]:
        args = replace(args, format="language", num_histories=2000, history_length=6, num_tasks=128, batch_size=16)
    elif given.format == "language":
        args = replace(args, num_steps=1500)
    return replace(args, lr=1e-4, batch_size=4, num_steps=100, num_tasks=64) if given.base_model else args


class Step(NamedTuple):
    state: Any  # a number, or a prompt
    action: Any  # a number, or a completion
    reward: float
    logprob: float = math.nan  # of the action, under the source learner


History = list[Step]
Actor = Callable[[list[History], list[Any]], list[Any]]  # the histories so far, and the states now -> actions


def draw(probabilities: np.ndarray, rng: Generator) -> np.ndarray:
    """(B, A) -> (B,)"""
    return (rng.random((len(probabilities), 1)) > probabilities.cumsum(1)[:, :-1]).sum(1)


# ---- 1. Tasks, B at a time, and the source algorithms that learn them ----


class Bandits:
    """Five arms, each paying 1 with its own probability. Fresh ones are of a kind that training seldom shows."""

    num_states, num_actions, episode_length = 1, 5, 1

    def __init__(self, count: int, rng: Generator, fresh: bool) -> None:
        self.rows, self.rng = np.arange(count), rng
        self.means = rng.uniform(0, 0.3 if fresh else 1, (count, self.num_actions))
        if fresh:
            self.means[self.rows, rng.integers(self.num_actions, size=count)] = rng.uniform(0.7, 1, count)

    def unrelated(self) -> "Bandits":
        return Bandits(len(self.rows), self.rng, fresh=True)

    def states(self, t: int, last_states: Any, last_actions: Any) -> Any:
        return np.zeros_like(self.rows)

    def rewards(self, t: int, states: Any, actions: Any) -> Any:
        return (self.rng.random(len(self.rows)) < self.means[self.rows, actions]).astype(float)

    def learn(self, T: int) -> np.ndarray:
        """Thompson sampling: pull each arm with the probability that it is the best. (B, T, the 4 parts of a Step)"""
        grid = (np.arange(32, dtype=np.float32) + 0.5) / 32  # the values that an arm's mean could have
        beliefs, steps = np.full((*self.means.shape, 32), 1 / 32, np.float32), []
        for t in range(T):
            # P(a is best) = the sum over x of P(mean of a = x) * the product over the other arms of P(mean < x).
            below = beliefs.cumsum(2) - beliefs / 2 + 1e-30  # (B, A, 32), like the beliefs
            others_below = below.prod(1, keepdims=True) / below
            best = (beliefs * others_below).sum(2)  # (B, A)
            best /= best.sum(1, keepdims=True)
            actions = draw(best, self.rng)
            rewards = self.rewards(t, None, actions)
            posterior = beliefs[self.rows, actions] * np.where(rewards[:, None], grid, 1 - grid)  # Bayes' rule
            beliefs[self.rows, actions] = posterior / posterior.sum(1, keepdims=True)
            steps.append([self.states(t, None, None), actions, rewards, np.log(best[self.rows, actions])])
        return np.transpose(steps, (2, 0, 1))


class DarkRooms:
    """A room of 5 x 5 cells. The agent starts in the middle, sees only where it is, and earns 1 for each step that
    ends on a hidden goal. Fresh tasks have goals that no training history has."""

    num_states, num_actions, episode_length = 25, 5, 10
    MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])
    FRESH_GOALS = (1, 8, 14, 16, 20)
    KEEP_EVERY = 10

    def __init__(self, count: int, rng: Generator, fresh: bool) -> None:
        self.rows, self.rng = np.arange(count), rng
        self.goals = rng.choice([cell for cell in range(25) if (cell in self.FRESH_GOALS) == fresh], count)

    def unrelated(self) -> "DarkRooms":
        rooms = DarkRooms(len(self.rows), self.rng, fresh=True)
        rooms.goals = self.rng.integers(25, size=len(self.rows))  # anywhere: of five fresh goals, two often agree
        return rooms

    def move(self, states: Any, actions: Any) -> np.ndarray:
        return (np.stack(np.divmod(states, 5), 1) + self.MOVES[actions]).clip(0, 4) @ (5, 1)  # 5 * row + column

    def states(self, t: int, last_states: Any, last_actions: Any) -> Any:
        return self.move(last_states, last_actions) if t % self.episode_length else np.full_like(self.rows, 12)

    def rewards(self, t: int, states: Any, actions: Any) -> Any:
        return (self.move(states, actions) == self.goals).astype(float)

    def learn(self, T: int) -> np.ndarray:
        """Q-learning that explores less and less. It needs more steps than a context holds, so keep every tenth
        episode: within a short stretch of a slow learner's history, there is no learning to be seen."""
        q, steps = np.zeros((len(self.rows), self.num_states, self.num_actions)), []
        states = actions = np.zeros_like(self.rows)
        for t in range(T * self.KEEP_EVERY):
            states = self.states(t, states, actions)
            greedy = q[self.rows, states] == q[self.rows, states].max(1, keepdims=True)
            epsilon = max(0.05, 1 - 1.25 * t / (T * self.KEEP_EVERY))
            policy = epsilon / self.num_actions + (1 - epsilon) * greedy / greedy.sum(1, keepdims=True)
            actions = draw(policy, self.rng)
            rewards = self.rewards(t, states, actions)
            q[self.rows, states, actions] = rewards + 0.9 * q[self.rows, self.move(states, actions)].max(1)
            if t // self.episode_length % self.KEEP_EVERY == 0:
                steps.append([states, actions, rewards, np.log(policy[self.rows, actions])])
        return np.transpose(steps, (2, 0, 1))


@dataclass
class Trial:
    """Fresh tasks, with all that the evaluation needs of them."""

    states: Callable[[int, Any, Any], Any]  # (t, the states and actions of step t - 1) -> the states of step t
    rewards: Callable[[int, Any, Any], Any]  # (t, states, actions) -> rewards
    unrelated_rewards: Callable[[int, Any, Any], Any]  # the same, by other tasks
    random_actor: Actor
    source_rewards: np.ndarray  # (B, T)


class GameHistories(Dataset):
    """One history for each of many bandits or dark rooms."""

    def __init__(self, game: type[Bandits | DarkRooms], count: int, T: int, rng: Generator) -> None:
        self.game, self.T, self.steps = game, T, game(count, rng, fresh=False).learn(T)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> History:
        return [Step(int(state), int(action), *rest) for state, action, *rest in self.steps[index].tolist()]

    def trial(self, count: int, rng: Generator, fresh: bool = True) -> Trial:
        tasks = self.game(count, rng, fresh)

        def random_actor(*_: object) -> list[int]:
            return rng.integers(self.game.num_actions, size=count).tolist()

        return Trial(tasks.states, tasks.rewards, tasks.unrelated().rewards, random_actor, tasks.learn(self.T)[..., 2])


class RolloutHistories(Dataset):
    """Histories of RLHF. A run is a task, PPO is its source learner, and a step is a whole episode."""

    def __init__(self, sources: list[PolicyRun], count: int, T: int, rng: Generator) -> None:
        self.sources, self.T = sources, T
        self.histories = [self.subsample(sources[n % len(sources)].episodes, rng) for n in range(count)]

    def subsample(self, episodes: list[Any], rng: Generator) -> History:
        """One episode from each of T equal stretches, so that a history runs from early in training to late."""
        edges = np.arange(self.T + 1) * len(episodes) // self.T
        return [Step(*episodes[index]) for index in rng.integers(edges[:-1], edges[1:])]

    def __len__(self) -> int:
        return len(self.histories)

    def __getitem__(self, index: int) -> History:
        return self.histories[index]

    def trial(self, count: int, rng: Generator, fresh: bool = True) -> Trial:
        """The rewards are those of the runs, so what is fresh here is the prompts. The random policy is the one that
        PPO started from. The unrelated rewards are another history's: they rise, whatever the model writes."""
        sources, next_sources = ([self.sources[n % len(self.sources)] for n in range(k, k + count)] for k in (0, 1))
        histories, others = (
            [self.subsample(run.held_out if fresh else run.episodes, rng) for run in each]
            for each in (sources, next_sources)
        )
        return Trial(
            states=lambda t, *_: [history[t].state for history in histories],
            rewards=lambda t, *texts: run_by_run(PolicyRun.score, sources, *texts),
            unrelated_rewards=lambda t, *_: [history[t].reward for history in others],
            random_actor=lambda _, prompts: run_by_run(PolicyRun.base_responses, sources, prompts),
            source_rewards=np.array([[step.reward for step in history] for history in histories]),
        )


# ---- 2a. The rl format: a token for each step ----


class StepTransformer(nn.Module):
    """Token t holds what is known when action t is chosen: the state, and the last action with its reward."""

    def __init__(self, num_states: int, A: int, args: Args) -> None:
        super().__init__()
        D = args.width
        self.state, self.position = nn.Embedding(num_states, D), nn.Embedding(args.history_length, D)
        self.outcome = nn.Embedding(2 * A, D)  # an action that paid is another token than the same one that did not
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(D, D // 16, 4 * D, dropout=0, batch_first=True, norm_first=True)
            for _ in range(args.num_layers)
        )
        self.norm, self.action_head = nn.LayerNorm(D), nn.Linear(D, A)
        # What follows an action depends on which it is, so these heads have an output for each.
        self.reward_head, self.state_head = nn.Linear(D, A), nn.Linear(D, A * num_states)

    def columns(self, histories: Sequence[History]) -> Tensor:
        """States, actions and rewards (0 or 1). (3, B, T)"""
        steps = np.array([[step[:3] for step in history] for history in histories], np.int64)
        return torch.tensor(steps, device=self.norm.weight.device).permute(2, 0, 1)

    def forward(self, states: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        """(B, T) each -> (B, T, D). The last action and reward are not read."""
        T = states.shape[1]
        outcomes = F.pad(self.outcome(2 * actions + rewards)[:, :-1], (0, 0, 1, 0))  # token t gets step t - 1's
        hidden = self.state(states) + outcomes + self.position.weight[:T]
        future = nn.Transformer.generate_square_subsequent_mask(T, states.device)
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        return self.norm(hidden)

    def losses(self, histories: Sequence[History]) -> dict[str, Tensor]:
        states, actions, rewards = self.columns(histories)
        hidden, taken = self(states, actions, rewards), F.one_hot(actions, self.action_head.out_features)  # (B, T, A)
        paid = (self.reward_head(hidden) * taken).sum(2)
        next_states = (self.state_head(hidden).view(*taken.shape, -1) * taken[..., None]).sum(2)
        losses = {
            "train/action_loss": F.cross_entropy(self.action_head(hidden).mT, actions),
            "train/reward_loss": F.binary_cross_entropy_with_logits(paid, rewards.float()),
            "train/state_loss": F.cross_entropy(next_states[:, :-1].mT, states[:, 1:]),
        }
        return {"train/loss": torch.stack(list(losses.values())).sum(), **losses}

    def actor(self) -> Actor:
        def act(histories: list[History], states: list[Any]) -> list[Any]:
            so_far = [[*history, Step(state, 0, 0)] for history, state in zip(histories, states, strict=True)]
            logits = self.action_head(self(*self.columns(so_far))[:, -1])
            return logits.softmax(1).multinomial(1).squeeze(1).tolist()

        return act


# ---- 2b. The language format: a history as text, for a stock language model ----
#
#     of RLHF:                                  of a game:
#
#     prompt: The film was                      state 12
#     completion:  a delight.\nI                action 3
#     reward: 1.25                              reward 0, state 11
#     ###                                       action 0


def escape(text: str) -> str:
    """One line without ###, from which `unescape` gets the text back."""
    spelled = {"\\": "\\\\", "\n": "\\n"}
    unsafe = r"[\\\n\r\v\f\x1c-\x1e\x85\u2028\u2029]|#(?=##)"
    return re.sub(unsafe, lambda match: spelled.get(match[0], f"\\u{ord(match[0]):04x}"), text)


def unescape(line: str) -> str:
    """A model may write a backslash that means nothing. That one stays."""
    meant = {"\\": "\\", "n": "\n"}
    escapes = r"\\([\\n]|u(?:00|20)[0-9a-f]{2})"
    return re.sub(escapes, lambda match: meant.get(match[1]) or chr(int(match[1][1:], 16)), line)


def world_text(last: Step | None, state: Any) -> str:
    """What the world says between two actions. No step comes before the first, and no state after the last."""
    if isinstance(last.state if last else state, int):
        parts = ([f"reward {last.reward:.0f}"] if last else []) + ([] if state is None else [f"state {state}"])
        return ", ".join(parts) + "\n"
    closing = f"reward: {last.reward:.2f}\n###\n" if last else ""
    return closing + ("" if state is None else f"prompt: {escape(state)}\ncompletion:")


def action_text(action: Any) -> str:
    return f"action {action}\n" if isinstance(action, int) else f" {escape(action)}\n"


def turns(history: History) -> list[str]:
    """The history's text, cut where the world and the agent take turns. Each turn is tokenised by itself."""
    texts, last = [], None
    for step in history:
        texts += [world_text(last, step.state), action_text(step.action)]
        last = step
    return [*texts, world_text(last, None)]


class TextTransformer(nn.Module):
    def __init__(self, lm: Any, tokens: distillation.TurnTokens, num_actions: int | None) -> None:
        super().__init__()
        self.lm, self.tokens, self.num_actions = lm, tokens, num_actions
        self.malformed: list[bool] = []  # for each action that it has written

    def losses(self, histories: Sequence[History]) -> dict[str, Tensor]:
        """The ordinary loss of a language model, on every token."""
        rows = [torch.tensor([id for turn in turns(history) for id in self.tokens[turn]]) for history in histories]
        labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(self.lm.device)
        logits = self.lm(input_ids=labels[:, :-1].clamp(min=0), use_cache=False).logits  # padding is at the end
        return {"train/loss": F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), ignore_index=-100)}

    def read(self, context: Tensor, new: Tensor, cache: DynamicCache) -> tuple[Tensor, Tensor]:
        """Add tokens to a cached context. Returns the longer context, and the next token's probabilities."""
        tokens = torch.cat([context, new], 1)
        hidden = ppo.hidden_states(self.lm.base_model, new, ppo.visible_tokens(tokens, context.shape[1]), cache)
        return tokens, ppo.next_token_logprobs(self.lm, hidden[:, -1], temperature=1.0).exp()

    def write_lines(self, context: Tensor, probabilities: Tensor, cache: DynamicCache) -> list[str]:
        """Sample up to a line's end, or for as long as the longest action, and leave the cache as it was."""
        tokens, lines = context, [""]
        while tokens.shape[1] - context.shape[1] < self.tokens.longest_action and not all("\n" in x for x in lines):
            tokens, probabilities = self.read(tokens, probabilities.multinomial(1), cache)
            lines = data.decode(self.tokens.tokenizer, tokens[:, context.shape[1] :])
        cache.crop(context.shape[1] - tokens.shape[1])
        return lines

    def parse(self, text: str) -> Any:
        """A line that names no action counts as a random one."""
        line, newline, _ = text.partition("\n")
        if self.num_actions is None:
            self.malformed.append(not newline)
            return unescape(line.removeprefix(" "))
        actions = {action_text(action): action for action in range(self.num_actions)}
        self.malformed.append(line + newline not in actions)
        return actions.get(line + newline, int(torch.randint(self.num_actions, ())))

    def actor(self) -> Actor:
        cache, context = DynamicCache(), None

        def act(histories: list[History], states: list[Any]) -> list[Any]:
            nonlocal context
            news = [  # what the cache has not seen: the last action as the world took it, and the world's answer
                self.tokens.fitted(action_text(history[-1].action), world_text(history[-1], state))
                if history
                else self.tokens.fitted("", world_text(None, state))
                for history, state in zip(histories, states, strict=True)
            ]
            new = ppo.pad_left(news, self.lm.device)
            context, probabilities = self.read(new[:, :0] if context is None else context, new, cache)
            return [self.parse(line) for line in self.write_lines(context, probabilities, cache)]

        return act


# ---- 3. Evaluate online: frozen weights, an empty context, fresh tasks, the model's own actions ----


def act_online(actor: Actor, trial: Trial, control: bool = False) -> np.ndarray:
    """The true rewards (B, T). The control is shown another task's, so what it still gains is not from feedback."""
    B, T = trial.source_rewards.shape
    histories: list[History] = [[] for _ in range(B)]
    states = actions = None
    earned = np.zeros((B, T))
    for t in range(T):
        states = np.array(trial.states(t, states, actions), object).tolist()
        actions = actor(histories, states)
        earned[:, t] = trial.rewards(t, states, actions)
        shown = trial.unrelated_rewards(t, states, actions) if control else earned[:, t]
        for history, *step in zip(histories, states, actions, shown, strict=True):
            history.append(Step(*step))
    return earned


@torch.no_grad()
def evaluate(
    model: Any, source: GameHistories | RolloutHistories, args: Args, fresh: bool = True
) -> dict[str, np.ndarray]:
    """The rewards (tasks, T) of the four contestants, on fresh tasks or on those of training."""
    torch.manual_seed(ppo.seed_for(args.seed, "evaluation"))
    rng, size, parts = np.random.default_rng(ppo.seed_for(args.seed, "fresh tasks")), 4 * args.batch_size, []
    for first in range(0, args.num_tasks, size):
        trial = source.trial(min(size, args.num_tasks - first), rng, fresh)
        rewards = {"model": act_online(model.actor(), trial), "source": trial.source_rewards}
        rewards["control"] = act_online(model.actor(), trial, control=True)
        parts.append(rewards | {"random": act_online(trial.random_actor, trial)})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def statistics(rewards: dict[str, np.ndarray]) -> dict[str, float]:
    """A share is a gain over the random policy in the last quarter of the steps, as a part of the source's gain."""
    late = {name: each[:, 3 * each.shape[1] // 4 :].mean() for name, each in rewards.items()}
    gain = late["source"] - late["random"] if late["source"] > late["random"] else math.nan
    return {
        "eval/share_of_source_gain": (late["model"] - late["random"]) / gain,
        "eval/control_share": (late["control"] - late["random"]) / gain,
        "eval/first_step_reward": rewards["model"][:, 0].mean(),
        **{f"eval/{name}_reward": reward for name, reward in late.items()},
    }


# ---- The algorithm ----


def make_source(args: Args, accelerator: Accelerator) -> GameHistories | RolloutHistories:
    rng = np.random.default_rng(ppo.seed_for(args.seed, "histories"))
    games: dict[str, Any] = {"bandit": Bandits, "darkroom": DarkRooms}
    game = games.get(args.source[0]) if len(args.source) == 1 else None
    distillation.check_settings(args, game)
    if game:
        return GameHistories(game, args.num_histories, args.history_length, rng)
    sources = [PolicyRun(folder, args.history_length, accelerator) for folder in args.source]
    return RolloutHistories(sources, args.num_histories, args.history_length, rng)


def make_tokens(source: GameHistories | RolloutHistories, args: Args) -> distillation.TurnTokens:
    texts = (turns(source[index]) for index in range(len(source)))
    if isinstance(source, GameHistories):
        return distillation.TurnTokens(texts, args, is_game=True)
    prompts = {episode[0] for run in source.sources for episode in run.held_out}
    unseen = [world_text(Step("", "", -987.65), prompt) for prompt in prompts]  # after a reward that is long to write
    return distillation.TurnTokens(texts, args, is_game=False, room_for=unseen)


def make_model(source: Any, tokens: Any, args: Args, accelerator: Accelerator) -> StepTransformer | TextTransformer:
    torch.manual_seed(ppo.seed_for(args.seed, "weights"))
    game: Any = source.game if isinstance(source, GameHistories) else None
    if args.format == "rl":
        return StepTransformer(game.num_states, game.num_actions, args).to(accelerator.device)
    if args.base_model:
        lm = ppo.load_model(AutoModelForCausalLM, args.base_model, accelerator)
    else:
        sizes: dict[str, Any] = {"n_layer": args.num_layers, "n_embd": args.width, "n_head": args.width // 16}
        sizes |= {"vocab_size": len(tokens.tokenizer), "n_positions": tokens.longest_history}
        config = GPT2Config(**sizes, activation_function="gelu", bos_token_id=0, eos_token_id=0)
        lm = GPT2LMHeadModel(config).eval()  # no dropout
    return TextTransformer(lm, tokens, game and game.num_actions).to(accelerator.device)


def train(args: Args) -> Path:
    """Distil, or continue to, and return the model's folder."""
    accelerator = runs.connect(single_process=True)
    runs.keep_commits(args.run_dir)
    source = make_source(args, accelerator)
    tokens = make_tokens(source, args) if args.format == "language" else None
    with runs.Run("distillation", args, accelerator, distillation.Inputs(args, source)) as run:
        if run.finished:
            return run.model_dir
        model = make_model(source, tokens, args, accelerator)
        optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)
        run.start(model, optimizer)

        for step in run.steps(args.num_steps):
            lr = args.lr * min(10 * (step + 1) / args.num_steps, 1 - step / args.num_steps)
            optimizer.param_groups[0]["lr"] = lr
            rng = np.random.default_rng(ppo.seed_for(args.seed, "batch", step))
            histories = [source[index] for index in rng.integers(len(source), size=args.batch_size)]

            # Plain supervised learning, with no reward to maximise. The reinforcement learning is in the data.
            stats: dict[str, Any] = model.losses(histories)
            stats["train/loss"].backward()
            checks.check_finite("the gradient", nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
            optimizer.zero_grad()

            # The source's loss on its own actions is a floor for the model's loss on them.
            stats["source/action_loss"] = -np.mean([each.logprob for history in histories for each in history])
            if step == args.num_steps - 1:
                rewards = evaluate(model, source, args)
                stats |= statistics(rewards)
                if args.source == ["darkroom"]:  # a low share here too means too little training, not too few goals
                    seen = statistics(evaluate(model, source, args, fresh=False))
                    stats["eval/share_on_training_goals"] = seen["eval/share_of_source_gain"]
                if isinstance(model, TextTransformer):
                    stats["eval/malformed_actions"] = np.mean(model.malformed)
                distillation.save_evaluation(run, rewards)
            run.log(step, stats | {"lr": lr})
            run.end_step(step, {})

        if isinstance(model, TextTransformer):
            runs.save_language_model(run, model.lm, model.tokens.tokenizer)
        else:
            tensors.save_weights(run, model)
        return run.model_dir


if __name__ == "__main__":
    runs.main(train, Args, default_args)
