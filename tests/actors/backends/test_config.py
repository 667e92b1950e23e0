"""Tests the configuration that all model agents share."""

import pytest

from actors import AgentError
from actors.backends.config import SamplingConfig, merge_system_message
from actors.config import ModelOptions

SYSTEM_MESSAGE = {"role": "system", "content": "rules"}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}


def test_model_options_have_exactly_the_keys_that_the_back_ends_accept():
    assert ModelOptions.__optional_keys__ == {*SamplingConfig.__struct_fields__, "engine"}


@pytest.mark.parametrize("options", [{"temperature": -1}, {"max_tokens": 0}, {"top_p": 0}, {"top_k": 1}])
def test_invalid_option_raises_an_error_that_names_it(options):
    (name,) = options
    with pytest.raises(AgentError, match=f"invalid model option: .*`{name}`"):
        SamplingConfig.from_options(options)


@pytest.mark.parametrize(
    ("user_content", "expected_content"),
    [("question", "rules\n\nquestion"), ([IMAGE_PART], [{"type": "text", "text": "rules"}, IMAGE_PART])],
)
def test_system_message_is_prepended_to_the_first_user_message(user_content, expected_content):
    reply = {"role": "assistant", "content": "answer"}
    messages = [SYSTEM_MESSAGE, {"role": "user", "content": user_content}, reply]
    assert merge_system_message(messages) == [{"role": "user", "content": expected_content}, reply]
