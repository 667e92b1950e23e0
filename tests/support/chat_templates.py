"""Builds tiny tokenizers with the chat templates of real model families, which TRL ships."""

import copy
import importlib.resources

from speedrun import Action
from tests.support.models import build_tiny_tokenizer

# A completion names the draft in its reasoning, and the final action in its answer.
DRAFT_ACTION = Action("home", "defect").to_text()
FINAL_ACTION = Action("gym", "cooperate").to_text()


def read_chat_template(name):
    return (importlib.resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def build_tokenizer(chat_template, special_tokens=()):
    tokenizer = copy.deepcopy(build_tiny_tokenizer())
    tokenizer.chat_template = chat_template
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    return tokenizer
