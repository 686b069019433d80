"""Files, URLs and hub ids -> query texts and label records, in file order. docs/data.md lists what is accepted."""

from lm_human_preference_details.data.candidates import Candidates, read_candidates
from lm_human_preference_details.data.demonstrations import Demonstration, load_demonstrations
from lm_human_preference_details.data.formats import Prompts, TextFormat, classifier_batches, classifier_inputs
from lm_human_preference_details.data.labels import Label, labels_fingerprint, read_labels, tokenize_labels
from lm_human_preference_details.data.queries import Texts, load_texts
from lm_human_preference_details.data.sources import absolute
from lm_human_preference_details.data.tokens import Tokenizer, decode, encode, token_id
from lm_human_preference_details.messages import name_of

__all__ = ["Candidates", "Demonstration", "Label", "Texts", "Tokenizer", "absolute", "classifier_batches", "decode"]
__all__ += ["encode", "labels_fingerprint", "load_demonstrations", "load_texts", "read_candidates", "read_labels"]
__all__ += ["Prompts", "TextFormat", "classifier_inputs", "name_of", "token_id", "tokenize_labels"]
