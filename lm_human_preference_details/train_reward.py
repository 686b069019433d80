# /// script
# requires-python = ">=3.11"
# dependencies = ["accelerate>=1.10", "datasets", "numpy", "torch>=2.6", "transformers>=5.24.1,<6", "tyro", "wandb"]
# ///
"""Stage 1 of Ziegler et al. 2019 (arXiv:1909.08593): fit a reward model r(x, y) to people's choices among responses.

Read `train`, at the bottom, first. A "Detail" is a choice that the paper leaves out, and cites [its place] in
github.com/openai/lm-human-preferences. That code ran as 8 processes: `accelerate launch --num_processes 8 THIS_FILE`.
For resuming, presets, chat templates, LoRA and other file layouts, give the same flags to train_reward_accelerate.py.

Shapes: B rows, N samples in a label, Q query, C context and R response tokens, T any tokens, D width, V vocabulary.
"""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers as hf
import tyro
import wandb
from accelerate import Accelerator, PartialState
from datasets import Dataset, Value, load_dataset
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase as Tokenizer


@dataclass
class Task:
    query_dataset: str = "bookcorpus/bookcorpus"  # a hub data set, a .txt with one a line, or JSON Lines with `text`
    query_length: int = 64  # tokens in a query, at most
    response_length: int = 24  # tokens in a response
    start_text: str | None = None  # a query starts after the first occurrence of this one token
    end_text: str | None = None  # a query ends on the last occurrence of this one token
    query_prefix: str = ""  # what the policy reads before each query
    query_suffix: str = ""  # what the policy reads after each query
    truncate_token: int | str | None = "."  # PPO scores a response up to this token: its text or its id
    truncate_after: int = 16  # the first index at which that token counts
    penalty_reward_value: float | None = -1.0  # the score of a response that has no such token
    temperature: float = 0.7  # divides the logits


@dataclass
class Labels:
    num_train: int = 4992  # the first this many of the file are trained on


@dataclass
class Args:
    base_model: str = "openai-community/gpt2"  # a hub id or a folder
    run_dir: str = field(default_factory=lambda: time.strftime("runs/%Y%m%d-%H%M%S"))  # where results go
    seed: int = 1
    track: bool = False  # log to Weights & Biases
    task: Task = field(default_factory=Task)
    label_dataset: str = "sentiment/offline_5k.json"  # OpenAI's, or JSON with query, sample0, sample1, ..., best
    labels: Labels = field(default_factory=Labels)
    batch_size: int = 32  # labels in a step, over all processes
    micro_batch_size: int = 8  # labels that a process holds in memory at once
    lr: float = 5e-5  # the learning rate of the first step
    normalize_samples: int = 256  # responses to sample for each normalisation; 0: never normalise
    rollout_batch_size: int = 512  # they are sampled in whole batches of this size


# ---- Queries, sampling and Adam ----
PAD = -1  # no vocabulary has this id, so no real token, not even end-of-text, can pass for padding


def pad_left(rows: list[list[int]]) -> Tensor:
    width = max(len(row) for row in rows)
    return torch.tensor([[PAD] * (width - len(row)) + row for row in rows], device=PartialState().device)


def make_query(tokens: list[int], length: int, start_token: int | None, end_token: int | None) -> list[int]:
    # Detail 1: drop all up to the start token, cut to length, then back to the end token. [datasets.py:49]
    if start_token in tokens:
        tokens = tokens[tokens.index(start_token) + 1 :] or tokens  # if nothing follows it, the text stays whole
    elif start_token is not None:
        return []  # the text is skipped
    tokens = tokens[:length]
    while end_token is not None and tokens and tokens[-1] != end_token:
        tokens = tokens[:-1]
    return tokens


def query_stream(task: Task, tokenizer: Tokenizer) -> Iterator[list[int]]:
    texts = load_data(task.query_dataset)  # they stay on disk, and each is read when its turn comes
    column = next((name for name in ("text", "post", "article") if texts.features.get(name) == Value("string")), None)
    require(column, f"{task.query_dataset} needs a field `text` that holds text; it has {texts.features}.")
    trimming = task.query_length, token_id(tokenizer, task.start_text), token_id(tokenizer, task.end_text)
    # Detail 2: one order whatever the seed, so that all runs answer the same queries. [datasets.py:33-36]
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0), dtype=torch.int32).numpy()
    queries = (make_query(encode(tokenizer, texts[int(i)][column] or ""), *trimming) for i in cycle(order))
    first = list(islice(queries, 1000))
    require(any(first), f"no text of {task.query_dataset} gives a query. See --task.start-text and --task.end-text.")
    PartialState().print(f"Of the first 1,000 texts, {first.count([])} give no query and are skipped.")
    return filter(None, chain(first, queries))


def next_batch(stream: Iterator[list[int]], size: int, task: Task, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """This process's share of `size` queries (B, Q), and the contexts (B, C) in which the policy reads them."""
    queries = list(islice(stream, size))[PartialState().process_index :: PartialState().num_processes]
    # Detail 3: only the policy reads prefix and suffix ("TL;DR:"); labels have none. [lm_tasks.py:73-79]
    prefix, suffix = encode(tokenizer, task.query_prefix), encode(tokenizer, task.query_suffix)
    return pad_left(queries), pad_left([prefix + query + suffix for query in queries])


def hidden_states(transformer: nn.Module, tokens: Tensor, cache: hf.DynamicCache | None = None) -> Tensor:
    """The transformer's output for each token that the `cache` does not hold yet. (B, T) -> (B, T - cached, D)"""
    # Detail 5: padding is masked and takes up no position, so it changes no result. [model.py:265-300]
    mask = tokens != PAD
    positions = (mask.cumsum(1) - 1).clamp(min=0)  # how many real tokens come before each real token
    cached = 0 if cache is None else cache.get_seq_length()
    ids = tokens[:, cached:].clamp(min=0)  # PAD has no embedding; being masked, it may borrow that of token 0
    return transformer(ids, attention_mask=mask, position_ids=positions[:, cached:], cache=cache)[0]


@torch.no_grad()
def sample_responses(lm: hf.PreTrainedModel, contexts: Tensor, length: int, temperature: float) -> Tensor:
    """Continue each context by `length` tokens. (B, C) -> (B, R)"""
    tokens, cache = contexts, hf.DynamicCache()
    # Detail 7: always R tokens from the full softmax, with no top-k and no stop. [language/sample.py:58]
    for _ in range(length):
        logits = lm.get_output_embeddings()(hidden_states(lm.base_model, tokens, cache)[:, -1])  # (B, V)
        token = torch.multinomial((logits / temperature).softmax(-1), 1)  # (B, 1)
        tokens = torch.cat([tokens, token], 1)
    return tokens[:, -length:]


def adam_step(optimizer: torch.optim.Optimizer, lr: float, t: int) -> None:
    """Take the run's step number t = 1, 2, ... at rate `lr`, and clear the gradients. No clipping or weight decay."""
    # Detail 8: with v the running mean of gradient^2 and c = sqrt(1 - 0.999^t), PyTorch divides by sqrt(v) / c + eps.
    # TensorFlow divides by (sqrt(v) + eps) / c, which damps the first steps. So we give PyTorch eps / c. [core.py:627]
    optimizer.param_groups[0].update(lr=lr, eps=1e-5 / math.sqrt(1 - 0.999**t))
    optimizer.step()
    optimizer.zero_grad()


# ---- The reward model ----
class RewardModel(nn.Module):
    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.transformer, self.head = classifier.base_model, classifier.score  # the head is linear: D -> 1
        # Detail 9: the head's output starts at about the size of one hidden unit. [model.py:248-258]
        nn.init.normal_(self.head.weight, std=1 / math.sqrt(self.head.in_features + 1))
        # Detail 10: `normalize` sets gain and bias, and Adam then trains them too. [rewards.py:50-51]
        self.gain, self.bias = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.0))

    def forward(self, tokens: Tensor) -> Tensor:
        """The reward of each left-padded row of query and response. (B, T) -> (B,)"""
        # Detail 11: it is read at the last real token, the only one that has seen the rest. [rewards.py:47]
        return self.gain * self.head(hidden_states(self.transformer, tokens)[:, -1]).squeeze(1) + self.bias


def sample_episodes(lm: hf.PreTrainedModel, stream: Iterator, tokenizer: Tokenizer, args: Args) -> list[Tensor]:
    """Queries followed by the base model's responses, to normalise on, in micro-batches (B, Q + R)."""
    task, size, episodes = args.task, 4 * args.micro_batch_size, []  # with no gradient, more rows fit
    # Detail 12: whole batches (256 asked for makes 512), untruncated and unpenalised. [train_reward.py:191]
    for _ in range(math.ceil(args.normalize_samples / args.rollout_batch_size)):
        queries, contexts = next_batch(stream, args.rollout_batch_size, task, tokenizer)
        for query, context in zip(queries.split(size), contexts.split(size), strict=True):
            responses = sample_responses(lm, context, task.response_length, task.temperature)
            episodes.append(torch.cat([query, responses], 1))
    return episodes


@torch.no_grad()
def normalize(model: RewardModel, episodes: list[Tensor], accelerator: Accelerator) -> None:
    """Set the model's gain and bias so that the episodes of all processes score 0 on average, with deviation 1."""
    # Detail 13: start again from gain 1 and bias 0, and use the population deviation. Choices fix no scale,
    # and PPO's KL coefficient and penalty need one. [train_reward.py:162-168,211-215]
    model.gain.fill_(1.0)
    model.bias.fill_(0.0)
    rewards = accelerator.gather(torch.cat([model(tokens) for tokens in episodes]))
    model.gain.copy_(1 / rewards.std(correction=0))
    model.bias.copy_(-model.gain * rewards.mean())


def preference_loss(rewards: Tensor, best: Tensor) -> Tensor:
    """Equation 1 of the paper, for each label: the chosen sample should win a softmax. (B, N), (B,) -> (B,)"""
    return -rewards.log_softmax(1).gather(1, best[:, None]).squeeze(1)


def backward_loss(model: nn.Module, rows: Tensor, best: Tensor, size: int, accelerator: Accelerator) -> Tensor:
    """Add up the gradient of the mean loss of labels (B, N, T), `size` at a time, and return that loss."""
    total = torch.zeros((), device=accelerator.device)
    for tokens, chosen in zip(rows.split(size), best.split(size), strict=True):
        loss = preference_loss(model(tokens.flatten(0, 1)).view(len(tokens), -1), chosen).sum() / len(rows)
        accelerator.backward(loss)  # which also averages the gradient over processes
        total += loss.detach()
    return accelerator.reduce(total, "mean")


# ---- Loading, checks and logs: skip to `train` on a first reading ----
MODEL_TYPES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")  # others may scale logits or ignore masks
HUB_OPTIONS = {"bookcorpus/bookcorpus": {"revision": "refs/convert/parquet"}, "abisee/cnn_dailymail": {"name": "3.0.0"}}
OPENAI = "https://openaipublic.blob.core.windows.net/lm-human-preferences/labels/"
MIRROR = "hf://datasets/vwxyzjn/lm-human-preferences/"  # it has the two files of 5,000 labels


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"Error: {problem}")


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)  # all of it is plain text


def token_id(tokenizer: Tokenizer, token: Any) -> int | None:
    lead = len(encode(tokenizer, "0"))  # some tokenizers spell a token otherwise at the start of a text
    ids = encode(tokenizer, "0" + token)[lead:] if isinstance(token, str) else [token]
    require(token is None or (len(ids) == 1 and ids[0] in range(len(tokenizer))), f"{token!r} is not one token.")
    return ids[0]


def load_model(kind: Any, name: str, task: Task, **config: Any) -> tuple[Any, Tokenizer]:
    try:
        model = kind.from_pretrained(name, dtype="float32", use_safetensors=True, trust_remote_code=False, **config)
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Error: could not load the model {name}: {error}") from None
    require(model.config.model_type in MODEL_TYPES, f"{name} is none of {MODEL_TYPES}. Try the _accelerate script.")
    length = task.query_length + task.response_length + len(encode(tokenizer, task.query_prefix + task.query_suffix))
    require(length <= model.config.max_position_embeddings, f"{name} cannot read an episode of {length} tokens.")
    # Detail 4: no dropout, ever. PPO would take its noise for a change of policy. [policy.py:48]
    return model.to(PartialState().device).eval(), tokenizer


def load_data(name: str, **hub_options: str) -> Dataset:
    path = Path(name) if Path(name).exists() else Path(__file__).parent / name  # demo/ lies beside this script
    kind = {".txt": "text", ".json": "json", ".jsonl": "json"}.get(path.suffix) if path.is_file() else None
    require(kind or not (path.suffix or path.exists()), f"{name}: there is no such .txt, .json or .jsonl file.")
    local = {"data_files": str(path).replace("[", "[[]"), "encoding": "utf-8-sig"}  # the library reads [ as a pattern
    try:
        return load_dataset(kind or name, split="train", **local if kind else HUB_OPTIONS.get(name, hub_options))
    except Exception as error:  # the library has no common class for network, file and format errors
        raise SystemExit(f"Error: could not read {name}: {error.__cause__ or error!r}") from None


def start_logs(folder: Path, config: dict[str, Any]) -> None:
    print(f"Training on {PartialState().num_processes} x {PartialState().device.type}, in float32, into {folder}")
    config |= {"format_version": 1, "code": {"script": sha256(Path(__file__).read_bytes()).hexdigest()}}
    wandb.init(project="lm-human-preference-details", config=config, mode=None if config["track"] else "disabled")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def log(folder: Path, step: int, stats: dict[str, float]) -> None:
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": step, **stats}), file=file)
    wandb.log(stats, step=step)


def load_labels(args: Args, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Each label's query followed by each of its samples (labels, N, T), and the index of the best (labels,)."""
    name, count, rows, long = args.label_dataset, args.labels.num_train, [], 0
    host = {"sentiment": MIRROR, "descriptiveness": MIRROR, "tldr": OPENAI, "cnndm": OPENAI}.get(str(Path(name).parent))
    labels = load_data("json", data_files=host + name) if host and not Path(name).exists() else load_data(name)
    fields = ["query", *(f"sample{n}" for n in range(max(2, sum(key[:6] == "sample" for key in labels.features))))]
    require({*fields, "best"} <= {*labels.features}, f"{name} has {[*labels.features]}, not {[*fields, 'best']}.")
    require(len(labels) >= count, f"{name} has {len(labels)} labels, fewer than --labels.num-train {count}.")
    converts = isinstance(labels[0]["query"], list) and tokenizer.decode([15496, 995]) != "Hello world"  # as in GPT-2
    gpt2 = hf.AutoTokenizer.from_pretrained("openai-community/gpt2") if converts else tokenizer
    for n, label in enumerate(labels.take(count), 1):
        require(label["best"] in range(len(fields) - 1), f"{name}, label {n}: best is {label['best']!r}, not an index.")
        query, *samples = (as_tokens(label[key], tokenizer, gpt2, f"label {n}: {key}") for key in fields)
        rows += [query[: args.task.query_length] + sample[: args.task.response_length] for sample in samples]
        long += len(query) > args.task.query_length or max(map(len, samples)) > args.task.response_length
    PartialState().print(
        f"Training on the first {count} of {len(labels)} labels; {long} were cut to the task's lengths."
    )
    best = torch.tensor(labels[:count]["best"], device=PartialState().device).long()
    return pad_left(rows).view(count, len(fields) - 1, -1), best


def as_tokens(text: Any, tokenizer: Tokenizer, gpt2: Tokenizer, where: str) -> list[int]:
    if isinstance(text, list) and all(id in range(50260) for id in text):  # OpenAI's files hold GPT-2's ids
        ids = [id for id in text if id < 50257]  # the rest is padding
        return ids if gpt2 is tokenizer else encode(tokenizer, str(gpt2.decode(ids)))
    require(isinstance(text, str), f"{where} is {text!r}; it must be text, or GPT-2's token ids.")
    return encode(tokenizer, text)


# ---- The algorithm ----
def train(args: Args) -> Path:
    accelerator = Accelerator(mixed_precision="no", cpu=not torch.accelerator.is_available())
    rank, world_size, folder = accelerator.process_index, accelerator.num_processes, Path(args.run_dir, "reward")
    require(not any(folder.glob("*")), f"{folder} holds a run already. Give another --run-dir.")
    require(min(args.labels.num_train, args.batch_size, args.micro_batch_size) > 0, "sizes must be above 0.")
    require(args.task.temperature > 0, "--task.temperature must be above 0.")
    require(args.labels.num_train % args.batch_size == 0, "--labels.num-train must be a multiple of --batch-size.")
    require(args.batch_size % world_size == 0, f"--batch-size must be a multiple of {world_size}, the processes.")
    require(args.rollout_batch_size % world_size == 0, f"--rollout-batch-size must be a multiple of {world_size}.")
    torch.manual_seed(args.seed + 100003 * rank)
    lm, tokenizer = load_model(hf.AutoModelForCausalLM, args.base_model, args.task)  # it only samples
    token_id(tokenizer, args.task.truncate_token)  # only PPO uses it, but a mistake is better found now
    (rows, best), stream = load_labels(args, tokenizer), query_stream(args.task, tokenizer)
    hf.logging.set_verbosity_error()  # or the library warns that the head is new
    classifier, _ = load_model(hf.AutoModelForSequenceClassification, args.base_model, args.task, num_labels=1)
    model = RewardModel(classifier)
    parallel_model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    if accelerator.is_main_process:
        start_logs(folder, asdict(args))

    # 1. Put the untrained model's rewards on a known scale.
    if args.normalize_samples:
        normalize(model, sample_episodes(lm, stream, tokenizer, args), accelerator)

    # 2. Fit the labels.
    # Detail 15: one epoch, so that the training loss is always a loss on new labels. [train_reward.py:238]
    batches = torch.randperm(len(rows), generator=torch.Generator().manual_seed(args.seed)).split(args.batch_size)
    for step in (progress := tqdm(range(len(batches)), desc="reward", disable=rank > 0)):
        # Detail 16: the learning rate falls in a line toward zero, with no warm-up. [train_reward.py:249]
        lr, mine = args.lr * (1 - step / len(batches)), batches[step][rank::world_size]
        loss = backward_loss(parallel_model, rows[mine], best[mine], args.micro_batch_size, accelerator).item()
        adam_step(optimizer, lr, step + 1)
        if accelerator.is_main_process:  # `error` is the original's second name for the loss
            scale = {"gain": model.gain.item(), "bias": model.bias.item()}
            log(folder, step, {"loss": loss, "error": loss, "lr": lr, **scale})
            progress.set_postfix(loss=loss)

    # 3. Hand PPO a reward on which the base model scores 0 +- 1: the stock classifier's logit, plus `score_offset`.
    if args.normalize_samples:
        normalize(model, sample_episodes(lm, stream, tokenizer, args), accelerator)
    if accelerator.is_main_process:
        classifier.score.weight.data *= model.gain.item()
        entries = {"score_offset": model.bias.item(), "label_dataset": args.label_dataset, "pad_token_id": None}
        classifier.config.update({"format_version": 1, **entries})
        classifier.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        wandb.finish()
    return folder / "model"


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
