# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "accelerate>=1.10", "datasets", "numpy", "torch>=2.6", "tqdm", "transformers>=5.24.1,<6",
#     "tyro", "wandb>=0.32",
# ]
# ///
"""Stage 1 of Ziegler et al. 2019 (arXiv:1909.08593): fit a reward model to people's choices.

A label is a query x, a few responses y to it (its samples), and the index of the best one. The
reward model is a language model's transformer with a new head that gives one number, the score
r(x, y). It is trained to give the best sample the highest score. Stage 2, train_policy.py, then
trains a language model to write responses that score highly.

After the options comes `train`, and then its steps. A "Detail" is a choice that the paper
leaves out. The details are numbered over both stages, and each cites a line of
github.com/openai/lm-human-preferences. That code ran as 8 processes, and so does this:

    accelerate launch --num_processes 8 train_reward.py

train_reward_accelerate.py takes the same flags. It adds resuming, chat models and LoRA.

Shapes: L labels in all, B rows of a batch, N samples in a label, Q query tokens, C context tokens
(a query with its prefix and suffix), R response tokens, T any tokens, D the width, V vocabulary.
"""

import gzip
import json
import math
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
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
from accelerate.utils import reduce
from datasets import load_dataset
from huggingface_hub import cached_assets_path, hf_hub_download
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase as Tokenizer


@dataclass
class Task:
    query_dataset: str = "bookcorpus/bookcorpus"  # Queries are cut from this data set or file.
    shuffle: bool = True  # Without it, the texts are read in the file's order.
    query_length: int = 64  # A query has at most this many tokens.
    response_length: int = 24  # A response has exactly this many tokens.
    start_text: str | None = None  # A query starts after the first occurrence of this token.
    end_text: str | None = None  # A query ends on the last occurrence of this token.
    query_prefix: str = ""  # The language model reads this before each query.
    query_suffix: str = ""  # The language model reads this after each query.
    truncate_token: int | str | None = "."  # PPO scores a response up to this token (text or id).
    truncate_after: int = 16  # That token counts only from this index of the response on.
    penalty_reward_value: float | None = -1.0  # A response without that token gets this score.
    temperature: float = 0.7  # The logits are divided by this.


@dataclass
class Labels:
    num_train: int = 4992  # Learn from this many labels of the file, and hold out the rest.


def new_run_dir() -> str:
    return time.strftime("runs/%Y%m%d-%H%M%S-") + secrets.token_hex(3)


@dataclass
class Args:
    base_model: str = "openai-community/gpt2"  # This is a Hugging Face id, or a folder.
    run_dir: str = field(default_factory=new_run_dir)  # The results go into this folder.
    seed: int = 1
    track: bool = False  # Log to Weights & Biases.
    task: Task = field(default_factory=Task)
    label_dataset: str = "sentiment/offline_5k.json"  # This is one of OpenAI's files, or your own.
    labels: Labels = field(default_factory=Labels)
    batch_size: int = 32  # A step learns from this many labels, over all processes.
    micro_batch_size: int = 8  # A process holds this many labels in memory at once.
    lr: float = 5e-5  # This is the learning rate of the first step.
    normalize_samples: int = 256  # The score's scale is set on this many responses; 0 skips that.
    rollout_batch_size: int = 512  # Those responses are sampled in whole batches of this size.


def train(args: Args) -> Path:
    accelerator = connect(args.track)
    folder = check_args(args, accelerator.num_processes)
    torch.manual_seed(args.seed + 100003 * accelerator.process_index)  # Each has its own seed.

    lm = load_model(hf.AutoModelForCausalLM, args.base_model)  # This one only samples.
    tokenizer = load_tokenizer(args.base_model, args.task, lm.config.max_position_embeddings)
    token_id(tokenizer, args.task.truncate_token)  # Fail now if PPO could not use this token.
    labels, best = load_labels(args, tokenizer)  # These are tokens (L, N, T) and indices (L,).
    stream = query_stream(args.task, tokenizer)
    classifier = load_model(hf.AutoModelForSequenceClassification, args.base_model, num_labels=1)
    model = RewardModel(classifier)
    synced_model = accelerator.prepare(model)  # This wrapper averages gradients over processes.
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if accelerator.is_main_process:
        tracker = start_logs(folder, asdict(args))

    # 1. Put the untrained model's scores on a known scale.
    if args.normalize_samples:
        normalize(model, sample_episodes(lm, stream, tokenizer, args), accelerator)
        check_scale(model, "before the first step")

    # 2. Fit the labels.
    # Detail 15: there is one epoch, so every loss is measured on labels that are new to the model.
    # See OpenAI's train_reward.py:238.
    num_train = args.labels.num_train
    shared_seed = torch.Generator().manual_seed(args.seed)  # All processes shuffle alike.
    batches = torch.randperm(num_train, generator=shared_seed).split(args.batch_size)
    start_time = time.time()
    progress = tqdm(batches, "reward", disable=not accelerator.is_main_process)
    for step, batch in enumerate(progress):
        # Detail 16: the learning rate falls in a line toward zero, with no warm-up.
        # See OpenAI's train_reward.py:249.
        lr = args.lr * (1 - step / len(batches))
        share = batch[accelerator.process_index :: accelerator.num_processes]
        loss = backward_loss(synced_model, labels[share], best[share], args.micro_batch_size)
        adam_step(optimizer, lr, step + 1)
        check_finite(model, f"in step {step}")

        stats = {
            "loss": loss,
            "error": loss,  # The original logs the loss under this name too.
            "lr": lr,
            "gain": model.gain.item(),
            "bias": model.bias.item(),
            "elapsed/time": time.time() - start_time,
        }
        # After the last step, test the model on the labels that it has not trained on.
        if step == len(batches) - 1 and len(labels) > num_train:
            stats["test/accuracy"] = evaluate(model, labels[num_train:], best[num_train:], args)
        if accelerator.is_main_process:
            log(folder, tracker, step, stats)
            progress.set_postfix(loss=loss)

    # 3. Rescale for PPO, so that the base model's responses have scores of mean 0 and deviation 1.
    if args.normalize_samples:
        normalize(model, sample_episodes(lm, stream, tokenizer, args), accelerator)
        check_scale(model, "after the last step")

    if accelerator.is_main_process:
        save_reward_model(model, classifier, tokenizer, args.label_dataset, folder / "model")
        if tracker:
            tracker.finish()
    return folder / "model"


# ---- The reward model ----


class RewardModel(nn.Module):
    """r(x, y) = gain * head(the transformer's last state) + bias"""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.transformer = classifier.base_model
        self.head = classifier.score  # This is a linear layer, from D numbers to one.
        # Detail 9: these small weights keep the head's first outputs on the scale of its inputs.
        # See OpenAI's model.py:248.
        nn.init.normal_(self.head.weight, std=1 / math.sqrt(self.head.in_features + 1))
        # Detail 10: `normalize` sets the gain and the bias, and Adam then trains the gain too. The
        # bias cancels in the loss, and so gets no gradient. See OpenAI's rewards.py:50.
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.tensor(0.0))
        # Detail 4: dropout stays off, in training too. See OpenAI's rewards.py:43.
        self.eval()

    def forward(self, tokens: Tensor) -> Tensor:
        """Give the score of each row, a query and a response padded on the left. (B, T) -> (B,)"""
        # Detail 11: the score is read at the last token, the only one that has seen all the
        # others. See OpenAI's rewards.py:47.
        last_state = hidden_states(self.transformer, tokens)[:, -1]  # (B, D)
        return self.gain * self.head(last_state).squeeze(1) + self.bias


# ---- 1 and 3. Normalise: put the scores on a known scale ----


def sample_episodes(
    lm: hf.PreTrainedModel, stream: Iterator[list[int]], tokenizer: Tokenizer, args: Args
) -> list[Tensor]:
    """Give micro-batches (B, Q + R) of episodes: queries, each with the base model's response."""
    task = args.task
    size = 4 * args.micro_batch_size  # With no gradient to keep, more rows fit in memory.
    episodes = []
    # Detail 12: the number of responses rounds up to whole batches. PPO's truncation and penalty
    # do not apply to them. See OpenAI's train_reward.py:191.
    num_batches = math.ceil(args.normalize_samples / args.rollout_batch_size)
    for _ in range(num_batches):
        queries, contexts = next_batch(stream, args.rollout_batch_size, task, tokenizer)
        for rows in torch.arange(len(queries)).split(size):
            responses = sample_responses(lm, contexts[rows], task.response_length, task.temperature)
            episodes.append(torch.cat([queries[rows], responses], 1))
    return episodes


@torch.no_grad()
def normalize(model: RewardModel, episodes: list[Tensor], accelerator: Accelerator) -> None:
    """Set the gain and the bias so that the episodes' scores have mean 0 and deviation 1."""
    # Detail 13: labels say only which sample is best. Stage 2 weighs the score against fixed
    # penalties, so it needs a known scale. We start again from gain 1 and bias 0, and the variance
    # divides by n, not by n - 1. See OpenAI's train_reward.py:211.
    model.gain.fill_(1.0)
    model.bias.fill_(0.0)
    own_scores = torch.cat([model(tokens) for tokens in episodes])
    scores = accelerator.gather(own_scores)  # These are the scores of all processes.
    model.gain.copy_(1 / scores.std(correction=0))
    model.bias.copy_(-model.gain * scores.mean())


# ---- For step 1: queries, and how a response is drawn (the same in both stages) ----

PAD = -1  # No vocabulary has this id, so no real token can be taken for padding.


def query_stream(task: Task, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Give the task's queries one by one, and start again when they run out."""
    records = load_texts(task.query_dataset)
    start_token = token_id(tokenizer, task.start_text)
    end_token = token_id(tokenizer, task.end_text)

    def query_at(index: int) -> list[int]:
        text = records[int(index)]["text"] or ""
        return make_query(encode(tokenizer, text), task.query_length, start_token, end_token)

    # Detail 2: the order does not depend on the run's seed, so all runs answer the same queries.
    # See OpenAI's datasets.py:33.
    order: Any = range(len(records))
    if task.shuffle:
        fixed_seed = torch.Generator().manual_seed(0)
        order = torch.randperm(len(records), generator=fixed_seed, dtype=torch.int32).numpy()
    check_queries([query_at(index) for index in order[:1000]])
    queries = map(query_at, cycle(order))
    return filter(None, queries)  # This skips the empty ones.


def make_query(
    tokens: list[int], length: int, start_token: int | None, end_token: int | None
) -> list[int]:
    """Cut a query from a text's tokens. If the result is empty, the text is skipped."""
    # Detail 1: drop everything up to the start token, cut to length, and then cut back to the end
    # token. With "." for both, a query is whole sentences. See OpenAI's datasets.py:49.
    if start_token is not None:
        if start_token not in tokens:
            return []
        start = tokens.index(start_token) + 1
        if start < len(tokens):  # If the start token is the text's last, the text stays whole.
            tokens = tokens[start:]
    tokens = tokens[:length]
    if end_token is not None:
        while tokens and tokens[-1] != end_token:
            tokens = tokens[:-1]
    return tokens


def next_batch(
    stream: Iterator[list[int]], size: int, task: Task, tokenizer: Tokenizer
) -> tuple[Tensor, Tensor]:
    """Give this process its share of `size` queries (B, Q), and their contexts (B, C)."""
    state = PartialState()  # This knows the processes, which are one to a GPU.
    whole_batch = list(islice(stream, size))
    queries = whole_batch[state.process_index :: state.num_processes]
    # Detail 3: a context is the query between a prefix and a suffix, such as "TL;DR:". The language
    # model reads the context, and the reward model the bare query. See OpenAI's lm_tasks.py:73.
    prefix = encode(tokenizer, task.query_prefix)
    suffix = encode(tokenizer, task.query_suffix)
    contexts = [prefix + query + suffix for query in queries]
    return pad_left(queries), pad_left(contexts)


def pad_left(rows: list[list[int]]) -> Tensor:
    width = max(len(row) for row in rows)
    padded = [[PAD] * (width - len(row)) + row for row in rows]
    return torch.tensor(padded, device=PartialState().device)


@torch.no_grad()
def sample_responses(
    lm: hf.PreTrainedModel, contexts: Tensor, length: int, temperature: float
) -> Tensor:
    """Continue each context by `length` tokens. (B, C) -> (B, R)"""
    tokens = contexts
    cache = hf.DynamicCache()
    output_layer = lm.get_output_embeddings()
    # Detail 7: we always draw R tokens from the full softmax, with no top-k and no stop at the
    # end-of-text token. See OpenAI's language/sample.py:58.
    for _ in range(length):
        hidden = hidden_states(lm.base_model, tokens, cache)[:, -1]  # (B, D)
        logits = output_layer(hidden) / temperature  # (B, V)
        # A NaN in the model's weights must not crash the draw, as `train` will stop and say so.
        probabilities = logits.softmax(1).nan_to_num(1.0)
        token = torch.multinomial(probabilities, 1)  # (B, 1)
        tokens = torch.cat([tokens, token], 1)
    return tokens[:, -length:]


def hidden_states(
    transformer: nn.Module, tokens: Tensor, cache: hf.DynamicCache | None = None
) -> Tensor:
    """Run the transformer on the tokens that are not in the cache. (B, T) -> (B, T - cached, D)"""
    # Detail 5: padding is masked and takes up no position, so it changes no result.
    # See OpenAI's model.py:265.
    is_real = tokens != PAD
    positions = is_real.cumsum(1) - 1  # The first real token of a row is at position 0.
    cached = 0 if cache is None else cache.get_seq_length()
    # For padding, ids and positions are -1. The model needs valid ones, and will ignore them.
    output = transformer(
        tokens[:, cached:].clamp(min=0),
        position_ids=positions[:, cached:].clamp(min=0),
        attention_mask=is_real,
        cache=cache,  # Older versions of transformers call this past_key_values.
        use_cache=cache is not None,
    )
    return output.last_hidden_state


# ---- 2. Fit the labels ----


def backward_loss(model: Any, labels: Tensor, best: Tensor, micro_batch_size: int) -> float:
    """Add up the gradient of the mean loss, one micro-batch at a time, and give that loss."""
    total = torch.zeros((), device=labels.device)
    # The processes are to average their gradients only once, in the last backward pass. A model
    # that is shared by several has `no_sync` to put that off, and `nullcontext` does nothing.
    no_sync = getattr(model, "no_sync", nullcontext)
    micro_batches = torch.arange(len(labels)).split(micro_batch_size)
    for rows in micro_batches:
        is_last = rows is micro_batches[-1]
        with nullcontext() if is_last else no_sync():
            scores = label_rewards(model, labels[rows])
            loss = preference_loss(scores, best[rows]).sum() / len(labels)
            loss.backward()
        total += loss.detach()
    return reduce(total, "mean").item()  # This averages over the processes.


def label_rewards(model: nn.Module, labels: Tensor) -> Tensor:
    """Give the score of each sample of each label. (B, N, T) -> (B, N)"""
    rows = labels.flatten(0, 1)  # (B * N, T)
    return model(rows).view(len(labels), -1)


def preference_loss(rewards: Tensor, best: Tensor) -> Tensor:
    """Give the paper's equation 1: the best sample should win a softmax. (B, N), (B,) -> (B,)

    `rewards` are the samples' scores r(x, y), which the paper calls by that name.
    """
    # (Detail 14, learning from ratings, is not in this file. See train_reward_accelerate.py.)
    return nn.functional.cross_entropy(rewards, best, reduction="none")


@torch.no_grad()
def evaluate(model: nn.Module, labels: Tensor, best: Tensor, args: Args) -> float:
    """Give the share of labels whose best sample gets the highest score. Ties share the credit."""
    parts = labels.split(args.micro_batch_size)
    scores = torch.cat([label_rewards(model, part) for part in parts])  # (B, N)
    is_top = scores == scores.amax(1, keepdim=True)
    credit = is_top / is_top.sum(1, keepdim=True)
    accuracy = credit.gather(1, best[:, None]).mean().item()
    PartialState().print(
        f"\nAccuracy on {len(labels)} held-out labels: {accuracy:.1%}. "
        f"Chance is {1 / labels.shape[1]:.1%}."
    )
    return accuracy


# ---- Adam, as TensorFlow has it (the same in both stages) ----


def adam_step(optimizer: torch.optim.Optimizer, lr: float, t: int) -> None:
    """Take the run's step number t = 1, 2, ... at the rate `lr`, and clear the gradients."""
    # Detail 8: Adam divides a step by sqrt(v), where v is a running mean of squared gradients.
    #     PyTorch's divisor:     sqrt(v) / correction + eps
    #     TensorFlow's divisor:  sqrt(v) / correction + eps / correction
    # The original used TensorFlow's, which makes the first steps smaller. See OpenAI's core.py:627.
    correction = math.sqrt(1 - 0.999**t)  # 0.999 is the decay of Adam's running mean.
    settings = optimizer.param_groups[0]
    settings["eps"] = 1e-5 / correction
    settings["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()


# ---- Loading, checks and logs ----

# Other kinds of model may scale their logits or ignore a mask, which the code above does not know.
MODEL_TYPES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
HUB_OPTIONS = {
    "bookcorpus/bookcorpus": {"revision": "refs/convert/parquet"},
    "abisee/cnn_dailymail": {"name": "3.0.0"},
}
HUB_COLUMNS = {
    "abisee/cnn_dailymail": "article",
    "vwxyzjn/summarize_from_feedback_tldr_3_filtered": "post",
}
USE_FULL = "Try train_reward_accelerate.py."


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"Error: {problem}")


@contextmanager
def failing_with(problem: str) -> Iterator[None]:
    """Turn a library's error into a message with no traceback."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"Error: {problem}: {error}") from None


def connect(track: bool) -> Accelerator:
    """Join the other processes, in plain float32 whatever accelerate's config file says."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a character.
    for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        is_on = os.getenv(f"ACCELERATE_USE_{plugin}") == "true"
        require(not is_on, f"{plugin} is not supported. Turn it off with `accelerate config`.")
    use_gpu = torch.accelerator.is_available()
    require(
        use_gpu or not torch.cuda.device_count(),
        "torch cannot use the GPUs. Update their driver, or set CUDA_VISIBLE_DEVICES=-1.",
    )
    if "WORLD_SIZE" in os.environ and torch.backends.mps.is_available():
        use_gpu = False  # On a Mac, processes can be joined only on the CPU.
    if track and wandb.setup().settings.mode == "online":
        advice = "--track needs `wandb login`, or WANDB_MODE=offline"
        with failing_with(advice):
            require(wandb.login(prompt=False, verify=True), advice)
    with failing_with("accelerate did not start in float32. In a notebook, restart the kernel"):
        return Accelerator(mixed_precision="no", dynamo_backend="no", cpu=not use_gpu)


def locate(name: str) -> str:
    """Look in the working folder, and then beside this script, where demo/ and mini/ lie."""
    beside = Path(__file__).parent / name
    if beside.exists() and not Path(name).exists():
        return str(beside)
    return os.path.expanduser(name)


def load_model(kind: Any, name: str, **options: Any) -> Any:
    hf.logging.set_verbosity_error()
    path = locate(name)
    with failing_with(f"could not load the model {name}"):
        config = hf.AutoConfig.from_pretrained(path, trust_remote_code=False, **options)
        require(config.model_type in MODEL_TYPES, f"{name} is none of {MODEL_TYPES}. {USE_FULL}")
        require(not getattr(config, "quantization_config", None), f"{name} must not be quantised.")
        if getattr(config, "activation_function", None) == "gelu_new":
            config.activation_function = "gelu_pytorch_tanh"  # It is the same, only faster.
        model, report = kind.from_pretrained(
            path,
            config=config,
            dtype="float32",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing = set(report["missing_keys"])
    if "num_labels" in options:  # Stage 1 is asking for a new head.
        missing.discard("score.weight")
    require(not missing, f"{name} is the wrong kind of model: it has no weights for {missing}.")
    return model.to(PartialState().device)


def load_tokenizer(name: str, task: Task, max_length: int) -> Tokenizer:
    """Load the tokenizer, and check that it suits this script and the task."""
    with failing_with(f"could not load the tokenizer of {name}"):
        tokenizer = hf.AutoTokenizer.from_pretrained(locate(name), trust_remote_code=False)
    require(
        len(tokenizer) > len(tokenizer.all_special_ids),
        f"{name} has no tokenizer. Save one in the same folder.",
    )
    # We join texts by joining their tokens, so "a" and "a" must give two characters and no more.
    joined = tokenizer.decode(2 * tokenizer.encode("a"))
    require(len(joined) <= 2, f"{name} adds a token or a space to every text. {USE_FULL}")
    affixes = encode(tokenizer, task.query_prefix + task.query_suffix)
    length = task.query_length + task.response_length + len(affixes)
    require(length <= max_length, f"{name} cannot read an episode of {length} tokens.")
    return tokenizer


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenise plain text, in which even "<|endoftext|>" is ordinary letters."""
    return tokenizer.encode(text, split_special_tokens=True)


def token_id(tokenizer: Tokenizer, token: int | str | None) -> int | None:
    if token is None:
        return None
    ids = tokenizer.encode(token) if isinstance(token, str) else [token]
    require(
        len(ids) == 1 and 0 <= ids[0] < len(tokenizer),
        f"{token!r} is not one token.",
    )
    return ids[0]


def read_records(path: str) -> list[dict]:
    """Read a .txt file with one text a line, a JSON array, or JSON Lines. It may be gzipped."""
    name = path.lower()
    open_file: Any = gzip.open if name.endswith(".gz") else open
    with failing_with(f"could not read {path} as .txt, .json or .jsonl in UTF-8"):
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            lines = [line.rstrip() for line in file if line.strip()]
        require(lines, f"{path} is empty.")
        text = "\n".join(lines)
        require("\0" not in text, f"{path} is not UTF-8. Save it as that.")  # UTF-16 has zeros.
        if name.endswith((".txt", ".txt.gz")):
            return [{"text": line} for line in lines]
        if not text.lstrip().startswith("["):
            text = "[" + ",\n".join(lines) + "]"
        return [dict(record) for record in json.loads(text)]


def load_texts(name: str) -> Any:
    """Load records that each have a `text`. Those of a hub data set stay on disk."""
    path = locate(name)
    if os.path.exists(path) or path.endswith((".txt", ".json", ".jsonl", ".gz")):
        records = read_records(path)
        for number, record in enumerate(records, 1):
            text = record.get("text")
            require(isinstance(text, str), f"{name}, record {number} needs a field `text`.")
            require(len(str(text)) < 1e6, f"{name}, record {number} is too long for a query.")
        return records
    with failing_with(f"{name} is no file, and could not be read from the hub"):
        dataset = load_dataset(name, split="train", **HUB_OPTIONS.get(name, {}))
        column = HUB_COLUMNS.get(name, "text")
        return dataset.select_columns(column).rename_columns({column: "text"})


def check_queries(first: list[list[int]]) -> None:
    require(any(first), "no text gives a query. See --task.start-text and --task.end-text.")
    PartialState().print(f"Of the first {len(first)} texts, {first.count([])} give no query.")


def check_positive(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name, None)
        require(value is None or 0 < value < math.inf, f"{name} must be above 0.")


def check_range(options: object, *names: str, most: float = sys.float_info.max) -> None:
    for name in names:
        value = getattr(options, name, 0)
        require(value >= 0, f"{name} must be 0 or more.")
        require(value <= most, f"{name} must be {most:g} or less.")


def check_finite(model: nn.Module, when: str) -> None:
    require(
        nn.utils.get_total_norm(model.parameters()).isfinite(),
        f"training diverged {when}, and no model is saved. Lower the learning rate.",
    )


def digest(name: str) -> str | None:
    """Hash a local file or a model's folder. By that, a report knows what a run has read."""
    path = Path(locate(name))
    if not path.exists():
        return None
    files = sorted(path.glob("[!.]*.*")) if path.is_dir() else [path]
    total = sha256()
    for file in filter(Path.is_file, files):
        total.update(file.read_bytes().replace(b"\r\n", b"\n"))  # Git may change line ends.
    return total.hexdigest()


def start_logs(folder: Path, config: dict[str, Any]) -> Any:
    """Write config.json. With --track, give a new W&B run, which leaves any other open one alone."""
    config["format_version"] = 1
    config["exp_name"] = Path(__file__).stem
    config["code"] = {"script": digest(__file__)}
    config["digests"] = {
        "base_model": digest(config["base_model"]),
        "task.query_dataset": digest(config["task"]["query_dataset"]),
    }
    if "label_dataset" in config:
        config["digests"]["label_dataset"] = digest(config["label_dataset"])
    with failing_with(f"could not start a run in {folder}. Give another --run-dir"):
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "config.json", "x") as file:  # Of two runs, only one can create it.
            json.dump(config, file, indent=2)
    state = PartialState()
    print(f"Training on {state.num_processes} x {state.device.type}, in float32, into {folder}")
    if not config["track"]:
        return None
    project = os.getenv("WANDB_PROJECT") or "lm-human-preference-details"
    with failing_with("W&B did not start"):
        return wandb.init(project=project, config=config, reinit="create_new")


def append(file: Path, record: dict[str, Any]) -> None:
    with failing_with(f"could not write to {file}"), open(file, "a") as lines:
        print(json.dumps(record), file=lines)


def check_args(args: Args, num_processes: int) -> Path:
    """Refuse settings that cannot work, and give the folder for this stage."""
    check_positive(args.task, "query_length", "response_length", "temperature")
    check_positive(args, "batch_size", "micro_batch_size", "rollout_batch_size")
    check_positive(args.labels, "num_train")
    check_range(args, "lr", "normalize_samples")
    require(
        args.labels.num_train % args.batch_size == 0,
        "--labels.num-train must be a multiple of --batch-size.",
    )
    for size in (args.batch_size, args.rollout_batch_size):
        require(
            size % num_processes == 0,
            f"{num_processes} processes cannot share {size} rows.",
        )
    folder = Path(args.run_dir, "reward").expanduser()
    require(not any(folder.glob("*")), f"{folder} holds a run already. Give another --run-dir.")
    return folder


def check_scale(model: RewardModel, when: str) -> None:
    require(
        model.gain < 1e6,
        f"normalising failed {when}: the scores are all equal, or NaN. No model is saved. "
        "Raise --normalize-samples, or lower the learning rate.",
    )


# ---- The labels: which of them train, and the tokens that the model reads ----

OPENAI = "https://openaipublic.blob.core.windows.net/lm-human-preferences/labels/"
OPENAI_FILES = ("offline_5k.json", "offline_60k.json", "online_45k.json")
MIRROR = "vwxyzjn/lm-human-preferences"  # This hub data set has the two files of 5,000 labels.
PUBLIC_FOLDERS = ("sentiment", "descriptiveness", "tldr", "cnndm", "demo", "mini")
GPT2_VOCABULARY = 50257
GPT2_PADDING = 50259
NEEDS_NO_SPACE = r"[\s\u0e00-\u109f\u1780-\u17ff\u3001-\u9fff\uff00-\uff9f]"  # Thai, Chinese, ...


def load_labels(args: Args, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Give the labels that train and up to 2,000 more (L, N, T), and their best samples (L,)."""
    name = args.label_dataset
    records = read_records(find_labels(name))
    check_spaces(records, name)
    records = records[: args.labels.num_train + 2000]
    require(
        len(records) >= args.labels.num_train,
        f"{name} has {len(records)} labels, fewer than --labels.num-train.",
    )
    labels = [
        label_parts(record, f"{name}, label {number}")
        for number, record in enumerate(records, 1)
    ]
    gpt2 = gpt2_tokenizer_if_needed(labels, name, tokenizer)
    rows = []
    num_cut = 0
    for number, parts in enumerate(labels, 1):
        where = f"{name}, label {number}"
        require(len(parts) == len(labels[0]), f"{where} has another number of samples.")
        query, *samples = [tokens_of(part, tokenizer, gpt2) for part in parts]
        for sample in samples:
            row = query[: args.task.query_length]
            row += sample[: args.task.response_length]
            require(row, f"{where} has no text to score.")
            num_cut += len(row) < len(query + sample)
            rows.append(row)
    PartialState().print(f"Of the labels' {len(rows)} rows, {num_cut} were cut to length.")
    tokens = pad_left(rows).unflatten(0, (len(records), -1))
    best = [int(record["best"]) for record in records]
    return tokens, torch.tensor(best, device=tokens.device)


def find_labels(name: str) -> str:
    """Give the path of the labels. OpenAI's files are downloaded once."""
    path = locate(name)
    if os.path.exists(path) or not name.endswith(OPENAI_FILES):
        return path
    with suppress(Exception):
        return hf_hub_download(MIRROR, name, repo_type="dataset")
    copy = cached_assets_path("lm-human-preferences") / name.replace("/", "-")
    if not copy.exists():
        with failing_with(f"{name} is no file, and could not be downloaded"):
            torch.hub.download_url_to_file(OPENAI + name, str(copy))
    return str(copy)


def check_spaces(records: list[dict], name: str) -> None:
    """Refuse a file whose samples lack the space after their query, as people tend to type them.

    A model's sample may rightly go on with the query's last word, so only the whole file can tell.
    """
    num_lacking = 0
    num_parted = 0
    for record in records:
        query = record.get("query")
        samples = [text for key, text in record.items() if re.fullmatch(r"sample\d+", key)]
        for sample in samples:
            if not isinstance(query, str) or not isinstance(sample, str):
                continue
            if sample.startswith(" ") or record.get("exact_spaces") is True:
                return
            joint = query.rstrip(" ")[-1:] + sample[:1]
            if re.search(NEEDS_NO_SPACE, joint):
                num_parted += 1
            elif len(joint) == 2 and joint[1] not in ",.;:!?":
                num_lacking += 1
    require(
        num_lacking <= num_parted,
        f"no sample of {name} begins with a space, so each would run into its query. Add the "
        'spaces or, if the text is right as it is, add "exact_spaces": true to one label.',
    )


def label_parts(label: dict, where: str) -> list[Any]:
    """Check a label, and give its query and then its samples. Each is text, or GPT-2's ids."""
    num_samples = sum(re.fullmatch(r"sample\d+", key) is not None for key in label)
    keys = ["query"] + [f"sample{n}" for n in range(max(2, num_samples))]
    for key in [*keys, "best"]:
        require(key in label, f"{where} has {list(label)}, and needs `{key}`.")
    best = label["best"]
    is_index = best in range(num_samples) and not isinstance(best, bool)
    require(is_index, f"{where}: best is {best!r}, which is no sample's index.")
    parts = [label[key] for key in keys]
    for part in parts:
        is_ids = isinstance(part, list) and all(id in range(GPT2_PADDING + 1) for id in part)
        require(is_ids or isinstance(part, str), f"{where} holds neither text nor GPT-2's ids.")
    return parts


def gpt2_tokenizer_if_needed(labels: list[list[Any]], name: str, tokenizer: Tokenizer) -> Any:
    """OpenAI's labels are GPT-2's ids, which a model with another vocabulary must read as text."""
    id_lists = [part for part in chain(*labels) if isinstance(part, list)]
    is_gpt2 = tokenizer.get_vocab().get("Hello") == 15496
    if is_gpt2 or not id_lists:
        return None
    require(
        GPT2_PADDING in chain(*id_lists) or name.endswith(OPENAI_FILES),
        f"{name} has token ids, which may be GPT-2's or this model's. Give text instead.",
    )
    return hf.AutoTokenizer.from_pretrained("openai-community/gpt2")


def tokens_of(part: str | list[int], tokenizer: Tokenizer, gpt2: Any) -> list[int]:
    if isinstance(part, str):
        return encode(tokenizer, part)
    ids = [id for id in part if id < GPT2_VOCABULARY]  # The others are padding.
    if gpt2 is None:
        return ids
    return encode(tokenizer, gpt2.decode(ids))


# ---- What the run writes ----


def log(folder: Path, tracker: Any, step: int, stats: dict[str, float]) -> None:
    append(folder / "metrics.jsonl", {"step": step, **stats})
    if tracker:
        tracker.log({"global_step": step, **stats}, step=step)


def save_reward_model(
    model: RewardModel, classifier: Any, tokenizer: Tokenizer, label_dataset: str, folder: Path
) -> None:
    """Save a stock classifier, whose logit plus `config.score_offset` is the score."""
    config = classifier.config
    classifier.score.weight.data *= model.gain.item()
    config.score_offset = model.bias.item()
    config.format_version = 1
    # Keep the user's own folder names out of a model that may be published.
    is_public = os.path.dirname(label_dataset) in PUBLIC_FOLDERS
    config.label_dataset = label_dataset if is_public else Path(label_dataset).name
    # The library scores the last token that is not padding, so padding needs a token of its own.
    tokenizer.add_special_tokens({"pad_token": "<|reward_padding|>"})
    config.pad_token_id = tokenizer.pad_token_id
    # The saved tokenizer is to read as `encode` does. It keeps only settings that it was made with.
    tokenizer.padding_side = "right"
    tokenizer.split_special_tokens = True
    tokenizer.init_kwargs.update(padding_side="right", split_special_tokens=True)
    if len(tokenizer) > config.vocab_size:
        classifier.cpu().resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with failing_with(f"could not save the reward model in {folder}"):
        classifier.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"The reward model is in {folder}")


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
