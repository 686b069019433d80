"""What today's models read: the ids of their stock tokenizer or chat template, in labels and in PPO alike."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from replay import watch
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE, WordLevel
from toys import CPU, ROOT, WORDS, curves, make_model, policy, read_jsonl, write_jsonl
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Gemma2Config, PreTrainedTokenizerFast

from lm_human_preference_details.extras import judge, sample
from lm_human_preference_details.extras import train_dpo_accelerate as dpo
from lm_human_preference_details.extras import train_sft_accelerate as sft
from lm_human_preference_details.extras.lib.candidates import Candidates, read_candidates
from lm_human_preference_details.lib import data, models, runs
from lm_human_preference_details.lib.checks import UserError

CASES, SMOL = ROOT / "tests/cases", "HuggingFaceTB/SmolLM2-135M-Instruct"
CUSTOM = {"preset": "custom", "task__query_length": 64, "task__query_dataset": ...}


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def template(tokenizer, messages, cue=False):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=cue, return_dict=False)


def stream_of(model, source, **changes):
    task, tokenizer = replace(policy.preset_task("custom"), **changes), AutoTokenizer.from_pretrained(model)
    form = models.load_text_format(str(model), tokenizer, task)
    return policy.QueryStream(data.load_texts(source, tokenizer, task.query_length, form), task, CPU)


def context_of(model, source, **changes):
    return stream_of(model, source, **changes).next_batch(1)[1][0].tolist()


def label_rows(model, records, **changes):
    form = stream_of(model, records, **changes).texts.format
    (label,) = data.tokenize_labels(data.read_labels(records), form.tokenizer, 256, 160, form)
    return [[*label.query, *each] for each in label.samples]


@pytest.fixture(scope="module")
def bytes_model(tmp_path_factory):
    """One token a byte, a beginning-of-text token, and a short chat template that trims what it is given."""
    backend = Tokenizer(
        BPE({x: n for n, x in enumerate(["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}</s>;{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    return make_model(tmp_path_factory.mktemp("bytes"), "llama", tokenizer, max_position_embeddings=512)


def test_marks_in_a_prompt_or_its_affixes_are_tokens():
    ids = [1, 4093, 198, 5820, 582, 4354, 30, 2, 198, 1, 520, 9531, 198]
    affixes = {"query_prefix": "<|im_start|>user\n", "query_suffix": "<|im_end|>\n<|im_start|>assistant\n"}
    assert context_of(SMOL, CASES / "chatml_prompts.jsonl") == context_of(SMOL, ["Name one fruit."], **affixes) == ids


HH = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Tea?\n\nAssistant:"


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"chosen": turns("Hi", "Yes?", "Tea?", "Sure."), "rejected": turns("Hi", "Yes?", "Tea?", "\nNo")}, 3),
        ({"chosen": HH + " Sure.", "rejected": HH + " \nNo"}, 3),
        ({"prompt": "Tea?", "chosen": "Sure.", "rejected": "\nNo"}, 1),
    ],
)
def test_pairs_are_read_in_the_chat_template(record, prompt):
    tokenizer, asked = AutoTokenizer.from_pretrained(SMOL), ["Hi", "Yes?", "Tea?"][-prompt:]
    assert label_rows(SMOL, [record]) == [template(tokenizer, turns(*asked, reply)) for reply in ("Sure.", "\nNo")]
    assert context_of(SMOL, [record]) == template(tokenizer, turns(*asked), cue=True)


@pytest.mark.parametrize("text", ["hello", "<s>hello", "a long prompt " * 40])
@pytest.mark.parametrize("chat", ["on", "off"])
def test_a_text_begins_with_one_beginning_of_text_token(text, chat, bytes_model):
    (row, _) = label_rows(bytes_model, [{"prompt": text, "chosen": "a", "rejected": "b"}], chat_template=chat)
    for ids in (row, context_of(bytes_model, [text], chat_template=chat, query_suffix="!" * text.startswith("h"))):
        assert ids[0] == 0 and ids.count(0) == 1 and len(ids) <= 256 + 3


@pytest.mark.parametrize(("chat", "cue"), [("on", "</s>;a:"), ("off", "\n\nAssistant:")])
def test_a_long_dialogue_loses_its_oldest_turns_and_keeps_its_system_message(chat, cue, bytes_model):
    (record,), tokenizer = read_jsonl(CASES / "long_dialogue.jsonl"), AutoTokenizer.from_pretrained(bytes_model)
    records = [{name: [{"role": "system", "content": "Be kind."}, *record[name]] for name in ("chosen", "rejected")}]
    ids = context_of(bytes_model, records, chat_template=chat)
    text = tokenizer.decode(ids)
    assert text.endswith("Which paint goes on top?" + cue) and "Be kind." in text and "fence" not in text
    assert label_rows(bytes_model, records, chat_template=chat)[0][: len(ids)] == ids


def test_a_long_prompt_in_the_template_is_cut_and_not_put_in_it_again():
    prompt = f"<|im_start|>user\n{'Hello there. ' * 50}Tea?<|im_end|>\n<|im_start|>assistant\n"
    text = AutoTokenizer.from_pretrained(SMOL).decode(context_of(SMOL, [prompt], query_length=64))
    assert text.startswith("<|im_start|>user\n") and text.endswith(prompt[-60:]) and text.count("<|im_start|>") == 2


def test_a_system_field_survives_sampling_and_labelling():
    tokenizer, record = AutoTokenizer.from_pretrained(SMOL), {"system": "Be kind.", "prompt": "Tea?"}
    stream = stream_of(SMOL, [record])
    queries, _, prompts = stream.next_batch(1)
    (query,), (reply,) = prompts.as_text(queries, torch.tensor([tokenizer("Yes").input_ids]))
    expected = template(tokenizer, [{"role": "system", "content": "Be kind."}, *turns("Tea?", "Yes")])
    for asked in (record, {"query": query}):
        assert label_rows(SMOL, [asked | {"sample0": reply, "sample1": "No", "best": 0}])[0] == expected


@pytest.mark.parametrize("chat", ["on", "off"])
def test_the_reward_model_reads_an_episode_as_it_would_the_same_label(chat, bytes_model, toy, tmp_path, capsys):
    pairs = [{"chosen": turns(f"q{n}", "yes"), "rejected": turns(f"q{n}", "no")} for n in range(9)]
    options = {"base_model": bytes_model, "task__chat_template": chat, "task__penalty_reward_value": None, **CUSTOM}
    toy.train(
        "both",
        "run",
        **options,
        reward__label_dataset=write_jsonl(tmp_path / "a.jsonl", pairs),
        policy__save_rollouts=True,
    )
    assert capsys.readouterr().out.count("as the model reads it: '<s>") == 2
    episodes = [x for x in read_jsonl("run/policy/rollouts.jsonl") if x["response"]]
    samples = write_jsonl(tmp_path / "b.jsonl", [Candidates(x["query"], [x["response"]]).fields() for x in episodes])
    judged = judge.Judge("run")(read_candidates(str(samples)))[:, 0]
    torch.testing.assert_close(judged, torch.tensor([x["score"] for x in episodes]), atol=1e-4, rtol=0)

    stock, tokenizer = (
        each.from_pretrained("run/reward/model") for each in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    whole = [x for x in episodes if len(x["response"].encode()) <= 8]
    for x in whole:
        ids = (
            template(tokenizer, turns(x["query"], x["response"]))
            if chat == "on"
            else tokenizer(x["query"] + x["response"]).input_ids
        )
        assert stock(torch.tensor([ids])).logits.item() + stock.config.score_offset == pytest.approx(
            x["score"], abs=1e-4
        )
        assert x["context_ids"] == (
            template(tokenizer, turns(x["query"]), True) if chat == "on" else tokenizer(x["query"]).input_ids
        )
    assert whole


def test_a_reward_model_that_records_no_format_is_read_in_the_first_one(bytes_model, toy, tmp_path, monkeypatch):
    model = toy.train("reward", "old", base_model=bytes_model)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({name: x for name, x in config.items() if name != "text_format"}))
    rows, prompts = (
        watch(monkeypatch, data.Prompts, "rows"),
        write_jsonl(tmp_path / "a.jsonl", [{"prompt": turns("q")}]),
    )
    toy.train(
        "policy",
        "new",
        **CUSTOM | {"task__query_dataset": prompts},
        base_model=bytes_model,
        rewards__trained_model=model,
    )
    assert AutoTokenizer.from_pretrained(bytes_model).decode(rows[0][0]).startswith("\n\nHuman: q\n\nAssistant: ")


def test_fine_tuning_reads_the_chat_template_and_learns_the_reply(bytes_model, monkeypatch):
    loaded, tokenizer = watch(monkeypatch, sft, "load_demonstrations"), AutoTokenizer.from_pretrained(bytes_model)
    sft.train(sft.Args([{"messages": turns("Hi", "Yes?", "Tea?", "No")}], str(bytes_model), batch_size=1))
    assert list(loaded[0][0].tokens) == template(tokenizer, turns("Hi", "Yes?", "Tea?", "No"))
    assert tokenizer.decode(list(loaded[0][0].tokens[-loaded[0][0].learned :])) == "No</s>;"


def test_a_reward_function_gets_the_fields_that_it_names(bytes_model, toy):
    def gold(queries, responses, reward_model, scale=1):
        seen.update(zip(queries, (each["ground_truth"] for each in reward_model), strict=True))
        return [scale * len(response) for response in responses]

    options = CUSTOM | {"task__query_dataset": CASES / "gold_prompts.jsonl", "task__query_length": 128}
    args, seen = toy.args("policy", "run", **options, base_model=bytes_model, rewards__trained_model=...), {}
    args.rewards.function = gold
    policy.train(args)
    assert {query[:13]: truth for query, truth in seen.items()} == {"A box holds 3": "7", "A box holds 8": "13"}


def test_a_sentencepiece_response_keeps_its_space(tmp_path, capsys):
    words = ["▁the", "▁film", "▁was", "▁great", "▁awful", "</s>"]
    backend = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    base = make_model(tmp_path / "base", "llama", PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    flags = [
        "--preset=custom",
        "--task.query-length=8",
        "--task.response-length=1",
        "--num-samples=64",
        "--output=a.jsonl",
    ]
    sample.main(runs.parse_args(sample.preset_args, [*flags, f"--base-model={base}", "--prompt", "the film was"]))
    (item,) = read_candidates("a.jsonl")
    assert judge.Judge()([item])[0, item.samples.index(" great")] == pytest.approx(9.00, abs=0.01)


LLAMA = ROOT / "tests/format_v1_2/base"
LLAMA_LABELS = [{"query": f"a {word}", "sample0": ". it is", "sample1": " to", "best": 0} for word in WORDS[:8]]


@pytest.fixture(params=[True, False], ids=["opening token", "opening space"])
def llama(request, tmp_path):
    return make_model(tmp_path / "llama", "llama", AutoTokenizer.from_pretrained(LLAMA, add_bos_token=request.param))


@torch.no_grad()
def test_a_llama_tokenizer_reads_whole_texts_under_the_default_preset(llama, toy):
    labels = write_jsonl(Path("labels.jsonl"), LLAMA_LABELS)
    options = {"base_model": llama, "label_dataset": labels, "task__query_length": 12, "task__truncate_token": None}
    with torch.enable_grad():
        model = toy.train("reward", "run", **options, lr=0, normalize_samples=0)
    stock, tokenizer = AutoModelForSequenceClassification.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    texts = [label["query"] + label[name] for label in LLAMA_LABELS for name in ("sample0", "sample1")]
    scores = stock(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(8, 2) + stock.config.score_offset
    assert curves("run/reward")[0]["loss"] == pytest.approx(-scores.log_softmax(1)[:, 0].mean().item(), abs=1e-4)
    torch.testing.assert_close(judge.Judge("run")(read_candidates(str(labels))), scores, atol=1e-4, rtol=0)


def test_a_query_trimmed_to_its_start_text_still_opens_as_the_model_expects(llama, toy):
    Path("queries.txt").write_text("one. two\n")
    options = {"base_model": llama, "task__query_dataset": "queries.txt", "task__query_length": 12}
    model = toy.train("both", "run", **options, task__start_text=".", policy__save_rollouts=True)
    tokenizer, episode = AutoTokenizer.from_pretrained(llama), read_jsonl("run/policy/rollouts.jsonl")[0]
    assert episode["context_ids"] == tokenizer("two").input_ids
    args = runs.parse_args(sample.preset_args, [f"--base-model={model}", "--prompt", "two"])
    assert sample.open_queries(args, CPU).next_batch(1)[1].tolist() == [episode["context_ids"]]


def test_a_start_text_beyond_the_query_s_length_is_found(llama):
    task = {"query_length": 8, "start_text": ".", "special_tokens": False, "stop_at_eos": False, "query_keep": "start"}
    context = context_of(llama, ["a long first sentence. two more"], **task)
    assert context == AutoTokenizer.from_pretrained(llama)("two mor").input_ids


def test_custom_looks_for_the_start_text_before_it_cuts(toy):
    context = context_of(toy.model, ["so. a long text with no other full stop"], query_length=8, start_text=".")
    assert context == AutoTokenizer.from_pretrained(toy.model)(" a long ").input_ids


def test_a_stored_dpo_run_keeps_its_format(llama, toy):
    flags = toy.flags("reward", "run", base_model=llama, normalize_samples=..., rollout_batch_size=...)
    stored = {"format_version": 1, "code": {"script": ""}, "text_format": {"special_tokens": False}}
    Path("run/dpo").mkdir(parents=True)
    write_jsonl(Path("run/dpo/config.json"), [stored])
    _, inputs = dpo.load_inputs(runs.parse_args(dpo.preset_args, flags), runs.connect())
    assert not inputs.notes["text_format"]["special_tokens"]


def test_models_that_need_converting_or_cannot_serve_are_told_why(toy, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    pickled = shutil.copytree(toy.model, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    Gemma2Config().save_pretrained(tmp_path / "gemma")
    for name, why in {"adapter": "merge_and_unload", "pickled": "convert them", "gemma": "soft-caps"}.items():
        with pytest.raises(UserError, match=why):
            toy.train("both", "run", base_model=name)
    with pytest.raises(UserError, match="has none"):
        toy.train("both", "run", task__chat_template="on")
