"""A recording, replayed through a small trainer's own `train`.

Only the libraries are touched, so the script's functions may have any names: `torch.multinomial` and `torch.randperm`
give the recorded draws, and `accelerator.prepare` puts in the recorded head. Everything else is only watched.
"""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator, PartialState
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import GPT2ForSequenceClassification, GPT2LMHeadModel

from lib.grading.cases import Case, Mismatch, task_options

__all__ = ["Replay"]


class Replay:
    def __init__(self, case: Case, folder: Path, run: str = "run") -> None:
        """`folder` is where the case has been prepared."""
        self.case = case
        self.folder = folder
        self.run_dir = folder / run
        self.is_ppo = case.json["kind"] == "ppo"
        self.rank = PartialState(cpu=not torch.accelerator.is_available()).process_index
        self.mine = [rollout["ranks"][self.rank] for rollout in case.rollouts]
        self.responses = torch.tensor([row for part in self.mine for row in part["responses"]])
        shuffles = [order for part in self.mine for order in part["permutations"]] if self.is_ppo else None
        self.shuffles = iter(shuffles or [case.json["permutation"]])
        self.has_ordered_queries = False
        self.position = (0, 0)  # the response, and its token, that are drawn next
        self.distributions: list[Tensor] = []  # what the script asked to draw from
        self.sampling_logprobs = torch.full(self.responses.shape, math.nan)
        self.rates: list[float] = []

    def multinomial(self, probabilities: Tensor, num_samples: int = 1, *_: Any, **__: Any) -> Tensor:
        row, t = self.position
        count = len(probabilities)
        if probabilities.ndim != 2 or num_samples != 1 or row + count > len(self.responses):
            raise Mismatch("torch.multinomial must draw one token a row, from (B, V), once for each response token")
        tokens = self.responses[row : row + count, t, None].to(probabilities.device)
        self.distributions.append(normalised := probabilities.detach() / probabilities.sum(1, keepdim=True))
        self.sampling_logprobs[row : row + count, t] = normalised.detach().gather(1, tokens).squeeze(1).log().cpu()
        self.position = (row, t + 1) if t + 1 < self.responses.shape[1] else (row + count, 0)
        return tokens.clone()

    def randperm(self, n: int, **options: Any) -> Tensor:
        """The first shuffle is that of the queries, which the file already has in their order."""
        order: Any = next(self.shuffles, []) if self.has_ordered_queries else range(n)
        self.has_ordered_queries = True
        if len(order) != n:
            raise Mismatch(f"torch.randperm({n}) is a shuffle that the original does not make here")
        return torch.tensor(order, dtype=options.get("dtype"), device=options.get("device"))

    def take_model(self, prepared: tuple[Any, ...]) -> None:
        self.model = next(each for each in prepared if isinstance(each, nn.Module))
        self.head = next(x for x in self.model.modules() if isinstance(x, nn.Linear) and x.out_features == 1)
        initial = self.case.weights("initial")
        name = "value_head" if self.is_ppo else "reward_head"
        if initial[f"{name}.weight"].any():  # a head that starts at zero is the script's to make
            self.head.load_state_dict({key: initial[f"{name}.{key}"] for key in self.head.state_dict()})

    def args(self, script: ModuleType) -> Any:
        hparams = self.case.hparams
        args = script.Args()
        vars(args).update(base_model=str(self.folder / "base"), run_dir=str(self.run_dir))
        vars(args.task).update(task_options(self.case, self.folder))
        if self.is_ppo:
            adaptive = hparams["rewards"]["adaptive_kl"] or {"target": None}
            vars(args.rewards).update({f"kl_{name}": x for name, x in adaptive.items()})
            vars(args.rewards).update(trained_model=str(self.folder / "reward_model"))
            vars(args.rewards).update(kl_coef=hparams["rewards"]["kl_coef"])
            vars(args.ppo).update(hparams["ppo"], micro_batch_size=7)
        else:
            names = ("batch_size", "lr", "rollout_batch_size", "normalize_samples")
            vars(args).update({name: hparams[name] for name in names}, micro_batch_size=3)
            args.label_dataset = str(self.folder / "labels.jsonl")
            args.labels.num_train = hparams["labels"]["num_train"]
        return args

    def train(self, script: ModuleType) -> None:
        prepare = Accelerator.prepare

        def preparing(accelerator: Accelerator, *prepared: Any, **options: Any) -> Any:
            self.take_model(prepared)
            return prepare(accelerator, *prepared, **options)

        with ExitStack() as stack:
            stack.enter_context(patch.multiple(torch, multinomial=self.multinomial, randperm=self.randperm))
            stack.enter_context(patch.object(Tensor, "multinomial", lambda *x, **y: self.multinomial(*x, **y)))
            stack.enter_context(patch.object(Accelerator, "prepare", preparing))
            hook = register_optimizer_step_pre_hook(lambda adam, *_: self.rates.append(adam.param_groups[0]["lr"]))
            stack.callback(hook.remove)
            script.train(self.args(script))
        PartialState().wait_for_everyone()

    def check(self) -> None:
        """Raises a Mismatch for the earliest number that is not OpenAI's."""
        if self.position != (len(self.responses), 0):
            raise Mismatch(f"{self.position[0]} responses came from torch.multinomial; expected {len(self.responses)}")
        stage = self.run_dir / ("policy" if self.is_ppo else "reward")
        logged = [json.loads(line) for line in (stage / "metrics.jsonl").read_text().splitlines()]
        self.case.check("the number of logged steps", len(logged), len(self.case.json.get("steps") or self.mine))
        (self.check_ppo if self.is_ppo else self.check_reward)(logged, stage / "model")

    def check_ppo(self, logged: list[dict[str, Any]], model: Path) -> None:
        case = self.case
        ppo = self.case.hparams["ppo"]
        steps = ppo["noptepochs"] * ppo["nminibatches"]
        sampled = self.sampling_logprobs.chunk(len(logged))
        for u, update in enumerate(case.json["updates"]):
            case.check(f"update {u}, log-probabilities in sampling", sampled[u], self.mine[u]["logprobs"], "outputs")
            case.check(f"update {u}, lr", self.rates[u * steps : (u + 1) * steps], [update["lr"]] * steps, "schedule")
            case.check_stats(f"update {u},", logged[u], update["stats"])
            case.check(f"update {u}, kl_coef", logged[u]["objective/kl_coef"], update["kl_coef"], "schedule")
        saved = GPT2LMHeadModel.from_pretrained(model).transformer.state_dict()
        case.check_weights(saved | self.head.state_dict(prefix="value_head."))

    def check_reward(self, logged: list[dict[str, Any]], model: Path) -> None:
        case = self.case
        case.check("the number of optimiser steps", len(self.rates), len(logged))
        for s, step in enumerate(case.json["steps"]):
            case.check(f"step {s}, lr", self.rates[s], step["lr"], "schedule")
            case.check_stats(f"step {s},", logged[s], step["stats"] | {"gain": step["gain"], "bias": step["bias"]})
        # The saved head has the gain folded in. The original's head has a bias too, which choices cannot move.
        saved = GPT2ForSequenceClassification.from_pretrained(model)
        gain = self.model.get_parameter("gain").cpu()
        heads = {"reward_gain": gain, "reward_bias": torch.tensor(saved.config.score_offset)}
        heads |= {"reward_head.weight": saved.score.weight / gain, "reward_head.bias": torch.zeros(1)}
        saved.resize_token_embeddings(len(case.weights("final")["wte.weight"]))  # less the token for padding
        case.check_weights(saved.transformer.state_dict() | heads, noisy=("reward_head.bias", "ln_f.bias"))
