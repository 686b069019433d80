"""The options that lib/ reads, as types.

The trainers define and explain their options, and lib/ may not import a trainer. So each class here lists what lib/
needs of one of theirs, and mypy checks that the two agree. A group of options is a property, so that a trainer's own
group, with its further options, fits.
"""

from typing import Literal, Protocol

from lm_human_preference_details.lib.options import Options

Penalty = float | Literal["auto", "lowest"] | None


class TaskOptions(Options, Protocol):
    query_dataset: str | None
    query_length: int
    response_length: int
    start_text: str | None
    end_text: str | None
    query_prefix: str
    query_suffix: str
    truncate_token: int | str | None
    truncate_after: int
    penalty_reward_value: Penalty
    stop_at_eos: bool
    chat_template: Literal["auto", "on", "off"]
    special_tokens: bool
    query_keep: Literal["start", "end"]


class MicroBatches(Options, Protocol):
    micro_batch_size: int | None
    sampling_micro_batch_size: int | None


class FolderOptions(Options, Protocol):
    run_dir: str | None
    seed: int


class RunOptions(FolderOptions, Protocol):
    """Of any script that writes a run folder."""

    track: bool
    save_interval: int | None

    @property
    def exp_name(self) -> str | None: ...


class StageOptions(RunOptions, Protocol):
    """Of either trainer."""

    base_model: str
    rename_fields: tuple[str, ...]
    lora_rank: int | None
    num_frozen_layers: int

    @property
    def preset(self) -> str: ...

    @property
    def task(self) -> TaskOptions: ...


class LabelOptions(Options, Protocol):
    num_train: int | None


class RewardOptions(StageOptions, MicroBatches, Protocol):
    label_dataset: str | None
    batch_size: int
    num_shards: int
    normalize_samples: int
    rollout_batch_size: int

    @property
    def labels(self) -> LabelOptions: ...

    @property
    def normalizes(self) -> bool: ...


class ScoreOptions(Options, Protocol):
    """The policy trainer's `rewards`."""

    trained_model: str | None
    function: str | None
    good_class: str | None
    kl_target: float | None
    kl_horizon: int


class PPOOptions(MicroBatches, Protocol):
    batch_size: int
    num_shards: int
    nminibatches: int
    whiten_rewards: bool
    ptx_coef: float
    ptx_dataset: str | None


class PolicyOptions(StageOptions, Protocol):
    reward_bits: Literal[8, 4] | None
    initial_policy: str | None
    eval_dataset: str | None
    preview_dataset: str | None

    @property
    def rewards(self) -> ScoreOptions: ...

    @property
    def ppo(self) -> PPOOptions: ...
