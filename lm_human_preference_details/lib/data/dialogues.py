"""Chat messages <-> a transcript in the style of hh-rlhf, which is how a dialogue is written wherever it is text."""

import re

Message = dict[str, str]  # role, content
SPEAKERS = {"system": "System", "user": "Human", "assistant": "Assistant"}
REPLY = "\n\nAssistant:"
TURN = re.compile(r"(?:\A\s*|\n\n)(System|Human|Assistant): ?")
BEGUN = "ends in a turn of the assistant's. A reply that has been begun cannot be continued: end with the user's turn."


class Dialogue(str):
    """A prompt's text, with the messages that it stands for."""

    messages: list[Message]


class LaterTurns(str):
    """A response that is more than one reply: a transcript of all that follows the prompt."""


def transcript(messages: list[Message]) -> str:
    return "".join(f"\n\n{SPEAKERS[message['role']]}: {message['content']}" for message in messages)


def dialogue(messages: list[Message], text: str | None = None) -> Dialogue:
    prompt = Dialogue(transcript(messages) + REPLY if text is None else text)
    prompt.messages = messages
    return prompt


def in_style_of(prompt: str, messages: list[Message]) -> Dialogue:
    """The messages as a transcript if `prompt` is one, and otherwise as the text of the last."""
    return dialogue(messages, None if is_transcript(prompt) else messages[-1]["content"])


def is_transcript(prompt: str) -> bool:
    return bool(TURN.match(prompt)) and prompt.rstrip(" ").endswith(REPLY)


def messages_of(prompt: str) -> list[Message]:
    if isinstance(prompt, Dialogue):
        return prompt.messages
    if not is_transcript(prompt):
        return [{"role": "user", "content": prompt}]
    roles = {speaker: role for role, speaker in SPEAKERS.items()}
    parts = TURN.split(prompt)[1:-2]
    return [{"role": roles[speaker], "content": text} for speaker, text in zip(parts[::2], parts[1::2], strict=True)]


def turns_of(response: str) -> list[Message]:
    if isinstance(response, LaterTurns):
        return messages_of(f"{REPLY} {response}{REPLY}")
    return [{"role": "assistant", "content": response}]


def is_within(part: str, text: str) -> bool:
    """White space aside."""
    return "".join(part.split()) in "".join(text.split())


def written(prompt: str) -> str:
    """Text from which `messages_of` gives the same messages back."""
    turns = messages_of(prompt)
    return turns[0]["content"] if len(turns) == 1 else transcript(turns) + REPLY


def with_system_text(prompt: str) -> str:
    """The prompt for a model with no chat template, which reads a system message only if the text shows it."""
    first = prompt.messages[0] if isinstance(prompt, Dialogue) else {}
    if first.get("role") != "system" or prompt.lstrip().startswith("System:"):
        return prompt
    return dialogue(messages_of(prompt)) if is_transcript(prompt) else f"{first['content']}\n\n{prompt}"
