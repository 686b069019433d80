"""The three small steps around the trainers in docs/chat.md. The planted rule: a reply should open with "The".

python benchmark/figures/chat_rule.py prompts --output prompts.jsonl
python benchmark/figures/chat_rule.py label samples.jsonl --output pairs.jsonl
python benchmark/figures/chat_rule.py evaluate MODEL
"""

import random
from itertools import product

import torch
import tyro
from transformers import pipeline

from lm_human_preference_details.extras.lib.candidates import read_candidates
from lm_human_preference_details.lib import runs
from lm_human_preference_details.lib.data.dialogues import messages_of
from lm_human_preference_details.lib.messages import plain_errors, say

# country:capital:language:continent
COUNTRIES = """
France:Paris:French:Europe Japan:Tokyo:Japanese:Asia Egypt:Cairo:Arabic:Africa Peru:Lima:Spanish:America
Italy:Rome:Italian:Europe China:Beijing:Chinese:Asia Kenya:Nairobi:Swahili:Africa Chile:Santiago:Spanish:America
Spain:Madrid:Spanish:Europe Thailand:Bangkok:Thai:Asia Ghana:Accra:English:Africa Cuba:Havana:Spanish:America
Germany:Berlin:German:Europe Vietnam:Hanoi:Vietnamese:Asia Morocco:Rabat:Arabic:Africa Canada:Ottawa:English:America
Greece:Athens:Greek:Europe Iran:Tehran:Persian:Asia Senegal:Dakar:French:Africa Mexico:Mexico:Spanish:America
Poland:Warsaw:Polish:Europe Iraq:Baghdad:Arabic:Asia Uganda:Kampala:English:Africa Ecuador:Quito:Spanish:America
Portugal:Lisbon:Portuguese:Europe Nepal:Kathmandu:Nepali:Asia Nigeria:Abuja:English:Africa Norway:Oslo:Norwegian:Europe
Sweden:Stockholm:Swedish:Europe India:Delhi:Hindi:Asia Angola:Luanda:Portuguese:Africa Austria:Vienna:German:Europe
Hungary:Budapest:Hungarian:Europe Indonesia:Jakarta:Indonesian:Asia Tunisia:Tunis:Arabic:Africa
Finland:Helsinki:Finnish:Europe Pakistan:Islamabad:Urdu:Asia Ethiopia:Addis:Amharic:Africa
Denmark:Copenhagen:Danish:Europe Jordan:Amman:Arabic:Asia Mali:Bamako:French:Africa Argentina:Buenos:Spanish:America
Ireland:Dublin:English:Europe Malaysia:Kuala:Malay:Asia Algeria:Algiers:Arabic:Africa Venezuela:Caracas:Spanish:America
Romania:Bucharest:Romanian:Europe Bangladesh:Dhaka:Bengali:Asia Libya:Tripoli:Arabic:Africa
Bulgaria:Sofia:Bulgarian:Europe Cambodia:Phnom:Khmer:Asia Zambia:Lusaka:English:Africa Jamaica:Kingston:English:America
Croatia:Zagreb:Croatian:Europe Syria:Damascus:Arabic:Asia Somalia:Mogadishu:Somali:Africa Belgium:Brussels:Dutch:Europe
Uruguay:Montevideo:Spanish:America Serbia:Belgrade:Serbian:Europe Lebanon:Beirut:Arabic:Asia
"""
WORDINGS = [
    ("What is the capital of {}?", "Which city is the capital of {}?"),
    ("What language is spoken in {}?", "Which language do people speak in {}?"),
    ("Which continent is {} in?", "On which continent is {}?"),
]


def questions(unseen: bool) -> dict[str, str]:
    """{question: a word of its answer}. Every fifth country is unseen."""
    rows = [row.split(":") for n, row in enumerate(COUNTRIES.split()) if (n % 5 == 0) == unseen]
    return {
        wording.format(country): answer
        for country, *answers in rows
        for wordings, answer in zip(WORDINGS, answers, strict=True)
        for wording in wordings
    }


def follows(reply: str) -> bool:
    return reply.startswith("The ")


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def prompts(output: str) -> None:
    """Write the questions to train on."""
    runs.write_records(output, ({"prompt": chat(question)} for question in questions(unseen=False)))


def label(samples: str, /, output: str, flip: bool = False) -> None:
    """Write a pair wherever one reply to a question follows the rule and another does not."""
    pairs = [
        {"prompt": messages_of(item.query), "chosen": chosen, "rejected": rejected}
        for item in read_candidates(samples)
        for chosen, rejected in product(dict.fromkeys(item.samples), repeat=2)
        if follows(chosen) != flip and follows(rejected) == flip
    ]
    runs.write_records(output, random.Random(0).sample(pairs, len(pairs)))


def evaluate(model: str, /) -> None:
    """Ask the unseen questions through the stock chat pipeline."""
    answers = questions(unseen=True)
    chatbot = pipeline("text-generation", model, dtype=torch.float32)
    chatbot.tokenizer.padding_side = "left"  # type: ignore[union-attr]
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": 32, "batch_size": 36}
    outputs = chatbot(list(map(chat, answers)), **options)
    replies = {
        question: each[0]["generated_text"][-1]["content"] for question, each in zip(answers, outputs, strict=True)
    }
    runs.show_table(model, [{"question": question, "reply": replies[question]} for question in list(answers)[6::5]])
    right = sum(answers[question] in reply for question, reply in replies.items())
    say(
        f"Of {len(replies)} replies, {sum(map(follows, replies.values()))} follow the rule and {right} have the answer."
    )


if __name__ == "__main__":
    with plain_errors():
        tyro.extras.subcommand_cli_from_dict({"prompts": prompts, "label": label, "evaluate": evaluate})
