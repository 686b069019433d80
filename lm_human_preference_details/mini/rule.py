"""The rule that made the mini task's labels. It prefers narration to talk."""

import re

NARRATION = {"the", "a", "of", "and", "in", "was", "had", "were", "his", "her"}
TALK = {"i", "i'm", "i'll", "you", "not", "no", "don't", "is", "am", "do"}


def true_reward(queries: list[str], responses: list[str]) -> list[int]:
    """A response gains 1 for each different word of narration, and loses 1 for each word of talk."""
    word_sets = [set(re.findall("[a-z']+", response.lower())) for response in responses]
    return [len(words & NARRATION) - len(words & TALK) for words in word_sets]
