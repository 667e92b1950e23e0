"""Writes the text of a message that has only acts, from the templates in `phrasings.toml`.

The template depends only on a seed and the split, so its wording reveals neither the speaker's kind nor its honesty.
"""

import functools
import importlib.resources
import re
import tomllib

from speedrun.actions.message import ActFields
from speedrun.constants import NO_ACT, Split

_PLACEHOLDER = re.compile(r"\{(.*?)\}")
_LOCATION_PHRASES = ("the office", "home", "the gym", "the social venue")
_MOTIVE_PHRASES = ("money", "health", "social capital")
_TEST_TEMPLATE_PERIOD = 3


@functools.cache
def load_templates(is_test_split: bool) -> dict[str, list[str]]:
    """Return the templates of each act, in the order of `ActFields`. The test split shares none with the others."""
    tables = tomllib.loads(importlib.resources.files(__package__).joinpath("phrasings.toml").read_text("utf-8"))
    return {
        act: [text for number, text in enumerate(texts, 1) if (number % _TEST_TEMPLATE_PERIOD == 0) == is_test_split]
        for act, texts in tables.items()
    }


def phrase_acts(acts: ActFields, seed: int, split: Split) -> str:
    """Return one sentence for each of `acts`. The 64-bit `seed` selects their templates."""
    sentences = []
    for (act, templates), value in zip(load_templates(split == "test").items(), acts, strict=True):
        seed, template_index = divmod(seed, len(templates))
        if value != NO_ACT:
            sentences.append(_fill_template(templates[template_index], act, value))
    return " ".join(sentences)


@functools.lru_cache(maxsize=4096)
def _fill_template(template: str, act: str, value: int) -> str:
    sentence = _PLACEHOLDER.sub(
        lambda match: match[1].split("|")[value] if match[1] else _phrase_value(act, value), template
    )
    return sentence.replace(" to home", " home")


def _phrase_value(act: str, value: int) -> str:
    if act.endswith("offer"):
        return "1 token" if value == 1 else f"{value} tokens"
    return (_MOTIVE_PHRASES if act == "claim_motive" else _LOCATION_PHRASES)[value]
