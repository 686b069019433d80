"""A tiny input for each exercise. It is printed with a wrong answer, so that the mistake can be found by hand."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, tensor
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel

from lm_human_preference_details import train_policy, train_reward

__all__ = ["Example", "make_examples", "shown"]

PAD = train_policy.PAD
TINY_MODEL = "The model is a random GPT-2 with V = 4 and D = 4."


def shown(numbers: Any) -> str:
    """A number or a tensor on one line, to 4 digits."""
    if isinstance(numbers, Tensor):
        return shown(numbers.tolist())
    if isinstance(numbers, list):
        return f"[{', '.join(map(shown, numbers))}]"
    return str(numbers) if isinstance(numbers, int) else f"{numbers + 0.0:.4g}"


class Example(NamedTuple):
    arguments: dict[str, Any]
    note: str = ""  # about the arguments that are not numbers

    def lines(self) -> list[str]:
        numbers = {name: x for name, x in self.arguments.items() if isinstance(x, Tensor | list | int | float)}
        lines = [f"{name} = {shown(x)}" for name, x in numbers.items()]
        return [*lines, self.note] if self.note else lines


def example(note: str = "", /, **arguments: Any) -> Example:
    return Example(arguments, note)


def tiny_config(vocab_size: int = 4) -> GPT2Config:
    sizes: dict[str, Any] = {"vocab_size": vocab_size, "n_embd": 4, "n_positions": 8, "n_layer": 1, "n_head": 1}
    return GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0, id2label={0: "score"})


def with_models() -> dict[str, Example]:
    lm = GPT2LMHeadModel(tiny_config()).eval()
    policy = train_policy.Policy(lm, temperature=0.5)
    nn.init.normal_(policy.value_head.weight)

    reward_model = train_reward.RewardModel(GPT2ForSequenceClassification(tiny_config()))
    nn.init.constant_(reward_model.gain, 2.0)
    nn.init.constant_(reward_model.bias, 1.0)
    episodes = [tensor([[1, 2], [2, 3]]), tensor([[3, 0]])]
    rewards = [reward_model(tokens) for tokens in episodes]

    parameter = nn.Parameter(tensor([1.0]))
    parameter.grad = tensor([1e-4])

    return {
        "normalize": example(
            f"The model has gain 2 and bias 1, with which it gives these episodes the rewards {shown(rewards)}.",
            model=reward_model,
            episodes=episodes,
            accelerator=train_reward.connect(track=False),
        ),
        "hidden_states": example(TINY_MODEL, transformer=lm.base_model, tokens=tensor([[PAD, 1, 2]]), cache=None),
        "sample_responses": example(
            "The model is a random GPT-2 with V = 1000, and the seed is fixed.",
            lm=GPT2LMHeadModel(tiny_config(1000)).eval(),  # the recordings have too few tokens to show a top-k of 50
            contexts=tensor([[PAD, 1], [2, 3]]),
            length=4,
            temperature=0.5,
        ),
        "adam_step": example(
            "The optimizer has one parameter, [1], whose gradient is [0.0001].",
            optimizer=torch.optim.Adam([parameter]),
            lr=0.1,
            t=1,
        ),
        "Policy.forward": example(
            f"{TINY_MODEL} Its temperature is 0.5.",
            self=policy,
            contexts=tensor([[PAD, 1]]),
            responses=tensor([[2, 3]]),
        ),
    }


def with_numbers() -> dict[str, Example]:
    return {
        "preference_loss": example(
            rewards=tensor([[0.0, 0.0], [1.0, 3.0]], requires_grad=True),
            best=tensor([0, 1]),
        ),
        "truncate_responses": example(responses=tensor([[9, 5, 9, 9, 6], [9, 9, 5, 5, 5]]), token=9, after=2),
        "shape_rewards": example(
            scores=tensor([10.0]),
            logprobs=tensor([[-1.0, -1.0, -3.0]]),
            ref_logprobs=tensor([[-3.0, -1.0, -2.0]]),
            kl_coef=0.5,
        ),
        "whiten": example(x=tensor([[1.0, 1.0], [5.0, 5.0]])),
        "estimate_advantages": example(
            rewards=tensor([[1.0, 0.0, 8.0]]),
            values=tensor([[1.0, 2.0, 4.0]]),
            gamma=0.5,
            lam=0.8,
        ),
        "policy_loss": example(
            "So the ratios are 1.5, 0.5 and 1.1.",
            logprobs=tensor([[1.5, 0.5, 1.1]]).div(2).log().requires_grad_(),
            old_logprobs=tensor([[0.5, 0.5, 0.5]]).log(),
            advantages=tensor([[1.0, 2.0, -1.0]]),
            cliprange=0.2,
        ),
        "value_loss": example(
            values=tensor([[2.0, -2.0, 0.5]], requires_grad=True),
            old_values=tensor([[0.0, 0.0, 0.0]]),
            returns=tensor([[3.0, 1.0, 1.0]]),
            cliprange=1.0,
        ),
        "adapt_kl_coef": example(kl_coef=2.0, kl=9.0, target=6.0, batch_size=50, horizon=100),
    }


def make_examples() -> dict[str, Example]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return with_models() | with_numbers()
