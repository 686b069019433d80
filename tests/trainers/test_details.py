"""One fact of the full scripts for each numbered detail. test_details_matter.py shows that it fails without it."""

import math
from dataclasses import replace

import pytest
import torch
from replay import noise_that_draws, watch
from toys import CPU, EOS, LETTERS, curves, make_model, policy, reward
from transformers import AutoModelForCausalLM

from lm_human_preference_details.lib import data, models, runs

PAD = policy.PAD
close = torch.testing.assert_close


def load(folder):
    return policy.load_model(AutoModelForCausalLM, str(folder), runs.connect()).cpu()


def stream(toy, **task):
    return policy.QueryStream(
        data.load_texts(str(toy.queries), models.load_tokenizer(str(toy.model)), 8), policy.Task(**task), CPU
    )


def logprobs_of(lm, contexts, responses, temperature=1.0):
    return policy.read_responses(lm, torch.tensor(contexts), torch.tensor(responses), temperature)[0]


def old_rollout(logprobs, values):
    return policy.Rollout(None, None, logprobs, None, values, torch.ones_like(logprobs).bool())


def test_01_queries_are_trimmed_to_sentences():
    assert policy.make_query([5, 0, 6, 0, 7, 7, 0], length=4, start_token=0, end_token=0) == [6, 0]
    assert policy.make_query([5, 0], length=4, start_token=0, end_token=0) == [5, 0]
    assert policy.make_query([5, 6], length=4, start_token=0, end_token=None) == []


def test_02_queries_come_in_one_shuffled_order(toy):
    queries = stream(toy)
    first_pass = [queries.query_at(position) for position in range(50)]
    in_file_order = [queries.texts[index] for index in range(50)]
    assert first_pass != in_file_order and sorted(first_pass) == sorted(in_file_order)
    assert first_pass == [stream(toy).query_at(position) for position in range(50, 100)]


def test_03_only_the_policy_reads_prefix_and_suffix(toy):
    queries, contexts, _ = stream(toy, query_prefix="ab", query_suffix="c").next_batch(1)
    assert contexts.tolist() == [[0, 1, *queries[0].tolist(), 2]]
    assert torch.equal(queries, stream(toy).next_batch(1)[0])


def test_04_no_dropout(tmp_path):
    args = policy.Args(base_model=str(make_model(tmp_path / "model", resid_pdrop=0.5)))
    lm = policy.load_twice(args, runs.connect())[0].cpu()
    assert torch.equal(logprobs_of(lm, [[1, 2]], [[3, 4]]), logprobs_of(lm, [[1, 2]], [[3, 4]]))


def test_05_padding_changes_nothing(toy):
    lm = load(toy.model)
    close(logprobs_of(lm, [[PAD, PAD, 1, 2]], [[3, 4]]), logprobs_of(lm, [[1, 2]], [[3, 4]]))


def test_06_temperature_divides_the_logits(toy):
    lm = load(toy.model)
    expected = (lm(torch.tensor([[1, 2]])).logits[0, -1] / 0.5).log_softmax(0)[3]
    close(logprobs_of(lm, [[1, 2]], [[3]], temperature=0.5)[0, 0], expected)


@torch.no_grad()
def test_07_tokens_come_from_the_full_softmax(tmp_path):
    lm, count = load(make_model(tmp_path / "model", vocab_size=100)), 10_000
    responses, _, _ = policy.sample_responses(
        lm, torch.ones(count, 1).long(), policy.gumbel_noise(lm, count, 2, "test"), 1.0
    )
    expected = count * lm(torch.ones(1, 1).long()).logits[0, 0].softmax(0)
    drawn = responses[:, 0].bincount(minlength=len(expected))
    assert ((drawn - expected) ** 2 / expected).sum() < 148.2  # chi-squared with 99 degrees of freedom, p = 0.001
    assert (responses[responses[:, 0] == EOS, 1] != EOS).any()


def test_08_adam_is_tensorflow_s():
    weight, gradient = torch.nn.Parameter(torch.zeros(1)), 1e-4
    optimizer, expected, m, v = torch.optim.Adam([weight], fused=True), 0, 0, 0
    for t in (1, 2, 3):
        weight.grad = torch.tensor([gradient])
        policy.adam_step(optimizer, 0.1, True, runs.connect())
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        expected -= 0.1 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (math.sqrt(v) + 1e-5)
        assert weight.item() == pytest.approx(expected, rel=1e-4)


def test_09_the_reward_head_starts_small(tmp_path):
    head = reward.RewardModel(load(make_model(tmp_path / "model", hidden_size=256)), seed=1).head
    assert head.weight.std().item() == pytest.approx(1 / math.sqrt(257), rel=0.15) and head.bias == 0


def test_10_gain_is_trained(toy, tmp_path):
    toy.train("reward", tmp_path, normalize_samples=0)
    assert abs(curves(tmp_path / "reward")[0]["gain"] - 1) > 1e-4


def test_11_reward_is_read_at_the_last_real_token(toy):
    model, samples = reward.RewardModel(load(toy.model), seed=1), [[3, 4, 5], [], [6]]
    tokens, segments, _ = reward.label_batch([data.Label("best_of_n", [1, 2], samples, 0)], CPU)
    alone = [
        model.head(model.transformer(torch.tensor([[1, 2, *sample]])).last_hidden_state[0, -1]) for sample in samples
    ]
    close(model(tokens, segments, 3)[0], torch.cat(alone))


def test_12_normalisation_samples_whole_batches(toy, tmp_path, monkeypatch):
    samples = watch(monkeypatch, reward, "sample_episodes")
    toy.train("reward", tmp_path, normalize_samples=20, rollout_batch_size=16)
    assert [sum(map(len, batches)) for batches in samples] == [32, 32]


def test_13_normalising_discards_gain_and_bias(toy, tmp_path, monkeypatch):
    model = reward.RewardModel(load(toy.model), seed=1)
    model.gain.data, model.bias.data = torch.tensor(7.0), torch.tensor(5.0)
    model.forward = lambda tokens, *_: model.gain * tokens + model.bias
    reward.normalize(model, [torch.tensor([[1], [5]])], reward.Args(), runs.connect())
    assert (model.gain.item(), model.bias.item()) == (0.5, -1.5)
    whens = watch(monkeypatch, reward, "sample_episodes", lambda args, _: args[2])
    toy.train("reward", tmp_path)
    assert whens == ["before", "after"]


def test_14_numeric_labels_set_the_first_scale():
    assert reward.label_scale([data.Label("scalar_rating", [], [], target) for target in (1, 5)]) == (3, 2)
    assert reward.label_scale([data.Label("scalar_compare", [], [], target) for target in (1, 5)]) == (1.5, 1)


def test_15_each_label_is_seen_once(toy, tmp_path, monkeypatch):
    in_file = watch(monkeypatch, data, "tokenize_labels")
    batches = watch(monkeypatch, reward, "backward_loss", lambda args, _: args[1])
    toy.train("reward", tmp_path)
    order = [in_file[0].index(label) for batch in batches for label in batch]
    assert sorted(order) == list(range(40)) and order != sorted(order)


def test_16_the_reward_s_learning_rate_falls(toy, tmp_path):
    toy.train("reward", tmp_path, lr=0.005)
    assert [line["lr"] for line in curves(tmp_path / "reward")] == pytest.approx([0.005, 0.004, 0.003, 0.002, 0.001])


def test_17_values_start_at_zero(toy):
    assert not policy.Policy(load(toy.model)).values(torch.ones(3, 16)).any()


def test_18_the_value_loss_reaches_the_transformer(toy):
    model = policy.Policy(load(toy.model))
    torch.nn.init.normal_(model.value_head.weight)
    _, _, hidden = policy.read_responses(model.lm, torch.tensor([[1]]), torch.tensor([[2, 3]]), 1.0)
    model.values(hidden).sum().backward()
    assert model.lm.transformer.wpe.weight.grad is not None and model.lm.transformer.wpe.weight.grad.any()


def test_19_responses_are_scored_up_to_a_full_stop():
    responses = torch.tensor([[0, 5, 0, 0, 6], [0, 0, 5, 5, 5]])
    truncated, ended = policy.truncate_responses(responses, policy.Task(truncate_token=0, truncate_after=2))
    assert truncated.tolist() == [[0, 5, 0, PAD, PAD], [0, 0, 5, 5, 5]] and ended.tolist() == [True, False]


def test_20_an_endless_response_gets_the_penalty():
    stop = LETTERS.index(".")
    task = policy.Task(truncate_token=stop, truncate_after=0, penalty_reward_value=-1)
    scores = policy.score_responses(lambda *_: torch.tensor([3.0, 3.0]), None, torch.tensor([[1, stop], [1, 1]]), task)
    assert scores.tolist() == [3, -1]


def test_21_kl_is_paid_token_by_token():
    logprobs, ref_logprobs = torch.tensor([[[-1.0, -1.0, -1.0]], [[-3.0, -1.0, -2.0]]])
    rollout = policy.Rollout(None, None, logprobs, ref_logprobs, None, logprobs < 0)
    assert policy.shape_rewards(torch.tensor([10.0]), rollout, kl_coef=0.5).tolist() == [[-1, 0, 9.5]]


def test_22_each_shard_shuffles_its_own_episodes():
    steps = list(policy.minibatches(policy.PPO(batch_size=32, num_shards=2, nminibatches=2, noptepochs=2), 1, 0, CPU))
    for epoch in (torch.cat(steps[:2]), torch.cat(steps[2:])):
        assert [sorted(shard) for shard in epoch.T.tolist()] == [list(range(0, 32, 2)), list(range(1, 32, 2))]
    assert set(steps[0][:, 0].tolist()) != set(steps[2][:, 0].tolist())


def test_23_whitening_stays_within_a_shard():
    two_shards = torch.tensor([[[1.0, 3.0], [10.0, 50.0]]])
    close(policy.whiten(two_shards, torch.ones_like(two_shards)), torch.tensor([[[-1.0, 1.0], [-1.0, 1.0]]]))


def test_24_whitened_rewards_keep_their_mean():
    rewards = torch.tensor([[[1.0, 5.0]]])
    _, returns = policy.advantages_and_returns(rewards, 0 * rewards, policy.PPO(gamma=0), rewards > 0)
    close(returns, torch.tensor([[[2.0, 4.0]]]))


def test_25_advantages_are_whitened_and_returns_are_not():
    ppo = policy.PPO(whiten_rewards=False, gamma=1, lam=0.5)
    rewards, values, mask = torch.tensor([[[[0.0, 6.0]]], [[[1.0, 2.0]]], [[[1.0, 1.0]]]])
    advantages, returns = policy.advantages_and_returns(rewards, values, ppo, mask)
    close(returns, torch.tensor([[[1 + (2 - 1) + 0.5 * (6 - 2), 6.0]]]))
    close(advantages, torch.tensor([[[-1.0, 1.0]]]))


def test_26_each_token_has_its_own_clip():
    zeros, logprobs = torch.zeros(1, 2), torch.tensor([[2.0, 0.5]]).log()
    loss, _ = policy.ppo_loss(logprobs, zeros, old_rollout(zeros, zeros), torch.ones(1, 2), zeros, policy.PPO())
    close(loss, torch.tensor([[-1.2, -0.5]]))


def test_27_values_are_clipped():
    zero, one = torch.zeros(1, 1), torch.ones(1, 1)
    _, stats = policy.ppo_loss(zero, one, old_rollout(zero, zero), zero, one, policy.PPO(cliprange_value=0.2))
    close(stats["ppo/loss/value"], 0.5 * 0.8**2 * one)


def test_28_the_kl_controller_s_gain():
    args = policy.Args(rewards=policy.Rewards(kl_target=6, kl_horizon=1000), ppo=policy.PPO(batch_size=500))
    assert [policy.adapt_kl_coef(1.0, kl, args) for kl in (0, 6, 6.6, 60)] == pytest.approx([0.9, 1, 1.05, 1.1])


def test_29_updates_round_up_and_the_rate_falls(toy, tmp_path):
    toy.train("policy", tmp_path, ppo__total_episodes=65, ppo__lr=0.003)
    assert [line["lr"] for line in curves(tmp_path / "policy")] == pytest.approx([0.003, 0.002, 0.001])


# ---- Since 2019. One batch of three episodes, of 1, 2 and 3 tokens, is worked by hand.

REAL = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 1, 1]]).bool()


@torch.no_grad()
def test_30_an_episode_ends_on_its_first_end_token(toy, monkeypatch):
    lm, passes = load(toy.model), watch(monkeypatch, policy, "hidden_states", lambda args, _: len(args[1]))
    noise = noise_that_draws([[EOS, 1, 1, 1], [2, 5, EOS, 1]], policy.gumbel_noise(lm, 2, 4))
    responses, logprobs, _ = policy.sample_responses(lm, torch.ones(2, 1).long(), noise, 1.0, (5, EOS))
    assert responses.tolist() == [[EOS, PAD, PAD, PAD], [2, 5, PAD, PAD]] and passes == [2, 1]
    assert torch.equal(logprobs != 0, responses != PAD)


def test_31_the_score_is_paid_on_the_end_token():
    rollout = policy.Rollout(None, None, -1.0 * REAL, -3.0 * REAL, 1.0 * REAL, REAL)
    rewards = policy.shape_rewards(torch.tensor([3.0, 5.0, 1.0]), rollout, kl_coef=0.5)
    assert rewards.tolist() == [[2, 0, 0], [-1, 4, 0], [-1, -1, 0]]
    # One-step errors: [1], [-1, 3], [-1, -1, -1]. Advantages: [1], [2, 3], [-3, -2, -1], of mean 0 and variance 14 / 3.
    ppo = policy.PPO(whiten_rewards=False, lam=1)
    advantages, returns = policy.advantages_and_returns(rewards[:, None], rollout.values[:, None], ppo, REAL[:, None])
    close(advantages[:, 0], torch.tensor([[1, 0, 0], [2, 3, 0], [-3, -2, -1]]) / math.sqrt(14 / 3))
    assert returns[:, 0].tolist() == [[2, 0, 0], [3, 4, 0], [-2, -1, 0]]


def test_32_the_loss_is_a_mean_over_all_real_tokens(toy):
    model, contexts, responses = policy.Policy(load(toy.model)), torch.ones(3, 1).long(), torch.where(REAL, 2, PAD)
    logprobs = policy.read_responses(model.lm, contexts, responses, 0.7)[0].detach() * REAL
    rollout = policy.Rollout(contexts, responses, logprobs, logprobs, 0.0 * REAL, REAL)[torch.arange(3)[:, None]]
    returns, args = torch.tensor([[2.0, 0, 0], [3, 4, 0], [-2, -1, 0]])[:, None], policy.Args()
    args.ppo.micro_batch_size = 1
    stats = policy.backward_loss(model, rollout, returns, returns, args, runs.connect())
    # Ratios are 1 and values 0. The six returns, which serve as advantages too, add up to 6, and their squares to 34.
    assert stats["ppo/loss/total"].item() == pytest.approx(-6 / 6 + 0.1 * 0.5 * 34 / 6, abs=1e-5)
    assert model.value_head.bias.grad.item() == pytest.approx(0.1 * -6 / 6)


def test_33_whitened_rewards_would_pay_for_length():
    rewards = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]])[:, None]  # the same score for all three

    def first_returns(ppo):
        return policy.advantages_and_returns(rewards, 0 * rewards, replace(ppo, lam=1), REAL[:, None])[1][
            :, 0, 0
        ].tolist()

    assert first_returns(policy.PPO()) == pytest.approx([1.5, 1, 0.5])
    assert first_returns(policy.preset_args("custom").ppo) == [1, 1, 1]


def todays_stream(tokenizer, text, chat=False, **task):
    form = data.TextFormat(tokenizer, chat=chat, special_tokens=True, end_tokens=(tokenizer.eos_token_id,))
    return policy.QueryStream(data.load_texts([text], tokenizer, 64, form), policy.Task(**task), CPU)


def test_34_the_policy_reads_the_stock_tokenizer_s_ids(gpt2_tokenizer):
    _, contexts, _ = todays_stream(gpt2_tokenizer, "sky", query_prefix="<|endoftext|>The ").next_batch(1)
    assert contexts[0].tolist() == gpt2_tokenizer("<|endoftext|>The sky").input_ids == [50256, 464, 6766]


def test_35_the_reward_model_reads_a_response_as_a_label(toy):
    tokenizer = models.load_tokenizer(str(toy.model))
    scorer, queries = (
        policy.Scorer(str(toy.reward_model), tokenizer, None, runs.connect()),
        todays_stream(tokenizer, "ab"),
    )
    query, _, prompts = queries.next_batch(1)
    close(scorer(query, torch.tensor([[3, EOS, PAD]]), prompts), scorer(query, torch.tensor([[3]])))


def test_36_only_a_chat_reply_must_end():
    responses, task = torch.tensor([[1, EOS], [1, 1]]), policy.preset_task("custom")
    task.penalty_reward_value = -1
    for chat, expected in ((True, [3, -1]), (False, [3, 3])):
        prompts = data.Prompts(data.TextFormat(None, chat=chat, end_tokens=(EOS,)))
        assert (
            policy.score_responses(lambda *_: torch.tensor([3.0, 3.0]), None, responses, task, prompts).tolist()
            == expected
        )
