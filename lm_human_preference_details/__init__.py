"""Fine-tuning language models from human preferences (Ziegler et al. 2019), with every detail written out."""

from importlib import import_module

from lm_human_preference_details import messages

# compat.py needs the trainers, so the chores must not know of it. It is imported when one of its names is asked for.
messages.FINDERS.append(lambda name: getattr(import_module(f"{__name__}.compat"), name))
