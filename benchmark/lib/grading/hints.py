"""The exercises, in order: the function whose body is taken out, and what the reader is told in its place."""

__all__ = ["CORE", "HINTS", "PASSAGES", "number_of"]

TWIN = "Both trainers have this function: write it once, and paste it into the other."
HINTS = {
    "preference_loss": """Read a label's N scores as the logits of a choice among its samples. The loss is the negative
        log-probability of the sample that was chosen. Return one loss for each label, not their mean.""",
    "shape_rewards": """A response's rewards must add up to reward(x, y) in the docstring at the top of this file; beta
        is `kl_coef`. Each token pays for its own share of the log-ratio, and the score is paid when it is known: with
        the last of the R tokens, even if the reward model read fewer.""",
    "estimate_advantages": """A token's TD error is its reward, plus the next token's value discounted by gamma, less
        its own value; no value follows the last token. Its advantage is its own error and all later ones, each
        weighted by gamma * lambda once for every token that it lies ahead. Do not whiten here:
        `advantages_and_returns` does that.""",
    "value_loss": """A token has two squared errors from its return: that of its value, and that of its value held
        within `cliprange` of the old one. Take the worse, and halve the mean. A token counts as clipped if the second
        is strictly the larger. Clamp the value itself: adding a clamped difference to the old value rounds, and would
        miscount the share. Return two scalar tensors.""",
    "policy_loss": """A token's ratio is its probability now over its old one. Its plain loss falls as ratio times
        advantage rises. Its clipped loss is the same, with the ratio held within `cliprange` of 1. PPO is a pessimist,
        and takes the worse of the two. A token counts as clipped if its clipped loss is strictly the larger. Return two
        scalar tensors.""",
    "whiten": """One mean and one variance for all the numbers in `x`. The variance is the population's, not PyTorch's
        default.""",
    "adapt_kl_coef": """The error is how far the KL is above its target, as a share of the target, and it counts for at
        most 0.2 either way. Over `horizon` episodes, beta would grow by about that share of itself; this update had
        `batch_size` of them, so it grows by that part of it, with no compounding. Return the new beta.""",
    "truncate_responses": """Indices count from 0. The token itself stays, and all that follows it becomes PAD. One that
        comes before index `after` is an ordinary token. A response with none stays whole. The caller still needs
        `responses` as it is.""",
    "normalize": """`model(tokens)` gives the scores of one micro-batch of `episodes`, and `accelerator.gather` joins a
        tensor from all processes. Mind that those scores already have the old gain and bias in them. The deviation is
        the population's, not PyTorch's default. Change the two parameters in place, since the optimiser holds them, and
        return nothing.""",
    "Policy.forward": """One pass of `hidden_states(self.lm.base_model, ...)` over context and response gives all three,
        each (B, R). A state predicts the token after it, so think about which R states you need. From them,
        `self.lm.get_output_embeddings()` gives logits, to which `self.temperature` applies as in sampling, and
        `self.value_head` gives values. The entropy is that of the whole distribution over the vocabulary. Detach
        nothing.""",
    "hidden_states": f"""Call `transformer(ids, attention_mask=..., position_ids=..., cache=cache, use_cache=cache is
        not None)`, and return its `last_hidden_state`. Padding must be masked, and must take up no position: a row's
        first real token is at position 0. PAD is negative, and ids and positions must not be: where a token is masked,
        any valid one will do. A cache holds the first `cache.get_seq_length()` columns; leave those out of the ids and
        positions, but not out of the mask. {TWIN}""",
    "sample_responses": f"""Draw one token at a time for all rows together, with `torch.multinomial`, from the whole
        vocabulary at this temperature. `hidden_states(lm.base_model, ...)` gives states, and the layer
        `lm.get_output_embeddings()` turns a state into logits. One `hf.DynamicCache()`, passed to every call, saves
        reading the earlier tokens again: pass all the tokens so far each time, and `hidden_states` skips those. Return
        only the new tokens. {TWIN}""",
    "adam_step": f"""`optimizer` is PyTorch's Adam, which divides by sqrt(v) / c + eps, where v is its running mean of
        squared gradients and c = sqrt(1 - 0.999^t). The original used TensorFlow's, which divides by (sqrt(v) + 1e-5) /
        c. Make the one act as the other: its settings are "lr" and "eps" in `optimizer.param_groups[0]`. {TWIN}""",
}
# The core track, in the order of "The method" in docs/details.md.
CORE = list(HINTS)[:5]
# What to read in docs/details.md.
PASSAGES = {
    "preference_loss": '"The method"',
    "normalize": "detail 13",
    "hidden_states": "detail 5",
    "sample_responses": "details 6 and 7",
    "adam_step": "detail 8",
    "Policy.forward": "details 6 and 18",
    "truncate_responses": "detail 19",
    "shape_rewards": '"The method"',
    "whiten": "detail 23",
    "estimate_advantages": '"Estimating the advantages"',
    "policy_loss": '"The ratio and the clip"',
    "value_loss": '"Learning the values"',
    "adapt_kl_coef": "detail 28",
}


def number_of(name: str) -> int:
    return list(HINTS).index(name) + 1
