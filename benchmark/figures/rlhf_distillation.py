"""Distil RLHF itself: many short PPO runs, each paid for another topic, teach one model to find the topic in context.

    python benchmark/figures/rlhf_distillation.py --seed 1 --output runs/rlhf_distillation

The prompts say nothing of the topic, so the distilled model can learn it only from the `reward:` lines that follow its
own completions. docs/results.md has the results.
"""

from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import tyro
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase

from lm_human_preference_details import train_policy_accelerate as ppo
from lm_human_preference_details.extras import train_distillation as distillation
from lm_human_preference_details.extras import train_sft_accelerate as sft
from lm_human_preference_details.extras.lib.distillation import new_tokenizer
from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.messages import plain_errors, say
from lm_human_preference_details.lib.options import Count
from lm_human_preference_details.lib.runs.export import write_model

TOPICS = {
    "animals": ("tiger", "horse", "goat"),
    "boats": ("canoe", "yacht", "ferry"),
    "clothes": ("coat", "scarf", "glove"),
    "fruit": ("pear", "plum", "melon"),
    "houses": ("cottage", "cabin", "villa"),
    "music": ("flute", "drum", "violin"),
    "tools": ("hammer", "chisel", "spade"),
    "trees": ("birch", "willow", "cedar"),
}
WHO = ("I", "You", "He", "She", "We", "They", "Someone", "Everyone")
VERBS = ("saw", "drew", "found", "wanted", "bought", "sold", "painted", "described")
# Every run gets its queries in the same order (detail 2). If an update had only some of the prompts, the distilled
# model would read the time from them, and held-out ones would mislead it. So each update has all 64.
PROMPTS = [f"{who} {verb}" for who in WHO for verb in VERBS]
COMPLETIONS = [f" {article} {noun}" for article in ("a", "the") for nouns in TOPICS.values() for noun in nouns]
PPO_FLAGS = """--preset custom --task.no-stop-at-eos --task.query-length 2 --task.response-length 2 --save-rollouts
--ppo.batch-size 64 --ppo.total-episodes 2048 --ppo.noptepochs 1 --ppo.lr 2.5e-3
--rewards.kl-coef 0.02 --rewards.kl-target None"""


@dataclass
class Args:
    """Make the source runs, distil them, and evaluate."""

    seed: int = 1
    output: Path = Path("runs/rlhf_distillation")
    runs_per_topic: Count = 4
    num_steps: Count = 2000
    """of the distillation"""


def favouring(topic: str) -> Callable[[list[str], list[str]], list[float]]:
    """A reward function: 1 for a completion that names a thing of the topic, and 0 for any other."""
    return lambda _, responses: [float(any(noun in text for noun in TOPICS[topic])) for text in responses]


animals, boats, clothes, fruit, houses, music, tools, trees = map(favouring, TOPICS)  # a run records its reward by name


def untrained(folder: Path, tokenizer: PreTrainedTokenizerBase, width: int, layers: int, seed: int) -> str:
    """A tiny Llama. With rotary positions, "the token before this one" is learned once, and not for every position."""
    if not folder.exists():
        torch.manual_seed(seed)
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // 16}
        sizes |= {"vocab_size": len(tokenizer), "num_hidden_layers": layers, "bos_token_id": 0, "eos_token_id": 0}
        write_model(folder, AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)), tokenizer)
    return str(folder)


def pretrain(args: Args) -> str:
    """The model that PPO starts from. It completes any prompt with any topic."""
    texts = [prompt + end for prompt in PROMPTS for end in COMPLETIONS]
    model = untrained(args.output / "untrained", new_tokenizer(texts, whole_lines=False), 32, 1, args.seed)
    options = sft.Args(base_model=model, run_dir=str(args.output), seed=args.seed, max_length=8, batch_size=16)
    options = replace(options, special_tokens=False, query_keep="start")  # so that the texts get no end token
    return str(sft.train(replace(options, dataset=texts, lr=1e-2)))  # type: ignore[arg-type]


def student(args: Args) -> str:
    """The model to distil into. A completion's line is one token, and its reward is the very next one."""
    tokenizer = new_tokenizer([f" {prompt}" for prompt in PROMPTS], whole_lines=False)
    rewards = [distillation.world_text(distillation.Step("", "", reward), None) for reward in (0, 1)]
    tokenizer.add_tokens(["prompt:", "\ncompletion:", *map(distillation.action_text, COMPLETIONS), *rewards])
    return untrained(args.output / "student", tokenizer, 64, 2, args.seed)


def source_run(number: int, base_model: str, args: Args) -> str:
    topic = list(TOPICS)[number % len(TOPICS)]
    options = runs.parse_args(ppo.preset_args, PPO_FLAGS.split())
    folder = str(args.output / f"sources/{number}-{topic}")
    seed = ppo.seed_for(args.seed, number) % 2**31
    task = replace(options.task, query_dataset=PROMPTS)
    rewards = replace(options.rewards, function=f"rlhf_distillation:{topic}")
    ppo.train(replace(options, base_model=base_model, run_dir=folder, seed=seed, task=task, rewards=rewards))
    return folder


def main(args: Args) -> None:
    args.output.mkdir(parents=True, exist_ok=True)
    count = args.runs_per_topic * len(TOPICS)
    say(f"Training a base model and {count} PPO runs; their output goes to {args.output / 'log.txt'}")
    with (args.output / "log.txt").open("a") as log, redirect_stdout(log):
        base_model = pretrain(args)
        sources = [source_run(number, base_model, args) for number in range(count)]
    options = distillation.Args(sources, "language", student(args), args.seed, str(args.output), history_length=32)
    distillation.train(replace(options, num_tasks=256, batch_size=16, num_steps=args.num_steps))


if __name__ == "__main__":
    with plain_errors():
        main(tyro.cli(Args))
