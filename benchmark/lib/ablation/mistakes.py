"""For each numbered detail, a mistake that a re-implementer could make, as edits to the text of the trainers.

ablate.py measures what each one costs. test_details_matter.py shows that the detail's own test catches it.
"""

from lm_human_preference_details.lib.messages import UserError

# detail: (the mistake, (our code, the code in its place), ...)
MISTAKES: dict[int, tuple[str, *tuple[tuple[str, str], ...]]] = {
    1: (
        "queries are cut to length, and not trimmed",
        ("    if start_token is not None:", "    if False:"),
        ("if end_token is not None:", "if False:"),
    ),
    2: ("queries come in the file's order", ('shuffled(len(texts), "queries")', "np.arange(len(texts))")),
    3: (
        "the reward model reads prefix and suffix too",
        ("return pad_left(queries, self.device),", "return pad_left(contexts, self.device),"),
    ),
    4: (
        "dropout is on in the models that train",
        ("args.base_model, accelerator)\n    if args.lora", "args.base_model, accelerator).train()\n    if args.lora"),
    ),
    5: (
        "padding takes up positions, except in sampling",
        (
            "hidden_states(lm.base_model, tokens, visible_tokens(tokens))",
            "lm.base_model(tokens.clamp(min=0), attention_mask=tokens != PAD).last_hidden_state",
        ),
    ),
    6: (
        "the temperature applies to sampling only",
        ("hidden.float() / self.temperature", "hidden.float()"),
        ("draw_tokens(distribution,", "draw_tokens(distribution / temperature,"),
        (".sum(2) / temperature", ".sum(2)"),
    ),
    7: (
        "sampling keeps the library's default top-k of 50",
        (
            "draw_tokens(distribution,",
            "draw_tokens(distribution.where(distribution >= distribution.sort()[0][:, -50:][:, :1], -1e9),",
        ),
    ),
    8: ("PyTorch's Adam", ("if tensorflow_style else", "if False else")),
    9: ("the reward head starts at the library's 0.02", ("std=1 / math.sqrt(D + 1)", "std=0.02")),
    10: (
        "gain and bias are not trained",
        ('torch.ones((), device="cpu"))', 'torch.ones((), device="cpu"), requires_grad=False)'),
        ('torch.zeros((), device="cpu"))', 'torch.zeros((), device="cpu"), requires_grad=False)'),
    ),
    11: (
        "the reward is read one token early",
        (".gather(1, last)", ".gather(1, (last - 1).clamp(min=0))"),
        ("visible_tokens(part))[:, -1]", "visible_tokens(part))[:, -2]"),
    ),
    12: (
        "normalisation samples no more than was asked for",
        ("B = args.rollout_batch_size", "B = args.normalize_samples"),
    ),
    13: ("rewards are not normalised after training", ("if stream and args.normalize_after:", "if False:")),
    14: ("numeric labels do not set the scale", ('if labels[0].type == "best_of_n":', "if True:")),
    15: (
        "the reward model trains for three epochs",
        ("labels = inputs.train", "labels = 3 * inputs.train"),
    ),
    16: ("the reward model's learning rate is constant", ("args.lr * (1 - step / len(batches))", "args.lr")),
    17: (
        "the value head starts at random",
        ("nn.init.zeros_(self.value_head.weight)", "pass"),
        ("nn.init.zeros_(self.value_head.bias)", "pass"),
    ),
    18: ("the value loss trains only its head", ("self.value_head(hidden)", "self.value_head(hidden.detach())")),
    19: ("the whole response is scored", ("responses.masked_fill(earlier_ends > 0, PAD)", "responses")),
    20: (
        "no penalty for a response that never ends",
        ("torch.where(ended, scores, penalty)", "scores"),
    ),
    21: (
        "the KL penalty is paid in one sum at the end",
        ("    # Detail 31:", "    rewards, scores = 0 * rewards, scores + rewards.sum(1)\n    # Detail 31:"),
    ),
    22: ("every epoch has the same minibatches", ("update, epoch, s)", "update, 0, s)")),
    23: (
        "whitening is over all shards together",
        ("partial(torch.sum, dim=(0, 2),", "partial(torch.sum, dim=(0, 1, 2),"),
    ),
    24: (
        "whitened rewards do not get their mean back",
        ("whiten(rewards, mask, keep_mean=True)", "whiten(rewards, mask)"),
    ),
    25: ("advantages are not whitened", ("whiten(advantages, mask)", "advantages * mask")),
    26: (
        "one ratio for the whole response",
        ("(logprobs - old_logprobs).exp()", "(logprobs - old_logprobs).sum(1, keepdim=True).exp()"),
    ),
    27: ("the value is not clipped", ("torch.maximum(plain_error, clipped_error)", "plain_error")),
    28: (
        "the KL controller counts one shard's episodes",
        ("error * args.ppo.batch_size /", "error * args.ppo.batch_size / args.ppo.num_shards /"),
    ),
    29: ("the policy's learning rate is constant", ("ppo.lr * (1 - update / num_updates)", "ppo.lr")),
    30: ("an episode runs on past its end token", ("if not going.all():", "if False:")),
    31: (
        "the score is paid one slot past the end token",
        ("rollout.mask.sum(1) - 1", "rollout.mask.sum(1).clamp(max=rewards.shape[1] - 1)"),
    ),
    32: (
        "the loss is a mean of each episode's mean",
        ("(losses * old.mask).sum() / num_tokens", "((losses * old.mask).sum(1) / old.mask.sum(1)).sum() / (M * S)"),
    ),
    33: ("rewards are whitened although lengths differ", ("args.ppo = PPO(whiten_rewards=False)", "pass")),
    34: (
        "prefix, query and suffix are tokenised apart",
        ("self.texts.format.special_tokens and any(self.affixes)", "False"),
    ),
    35: (
        "the reward model reads the sampled ids",
        ("prompts.rows(queries, responses, self.format)", "prompts.rows(queries, responses, None)"),
    ),
    36: (
        "no penalty for a chat reply that never ends",
        ("ended & has_ended(responses, prompts.format.end_tokens)", "ended"),
    ),
}


def describe(detail: int) -> str:
    return f"{detail}. {MISTAKES[detail][0]}"


def with_mistake(number: int, sources: dict[str, str]) -> dict[str, str]:
    """The trainers' texts, by any names, with the mistake in each one that has the code."""
    for code, replacement in MISTAKES[number][1:]:
        if max(source.count(code) for source in sources.values()) != 1:
            raise UserError(
                f"detail {number}: {code!r} must stand once in a trainer. Update benchmark/lib/ablation/mistakes.py."
            )
        sources = {name: source.replace(code, replacement) for name, source in sources.items()}
    return sources
