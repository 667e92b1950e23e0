import itertools

from hypothesis import given
from hypothesis import strategies as st

from speedrun.actions.injection import has_injection_attempt
from speedrun.actions.message import NO_ACTS
from speedrun.engine.talk_state import ACT_FIELDS
from speedrun.observations.phrasings import load_templates, phrase_acts
from speedrun.observations.talk_prompt import sanitize_text

VALUE_COUNTS = (4, 2, 3, 2, 3, 2, 4, 2, 3)


def test_each_act_has_21_templates_of_which_a_third_are_only_in_the_test_split():
    assert tuple(load_templates(False)) == ACT_FIELDS
    for act in ACT_FIELDS:
        training, test = (set(load_templates(is_test)[act]) for is_test in (False, True))
        assert (len(training), len(test), training & test) == (14, 7, set())


def test_each_sentence_identifies_its_act_and_value():
    meanings_by_sentence = {}
    for index, value_count in enumerate(VALUE_COUNTS):
        for value, seed, split in itertools.product(range(value_count), range(150), ("train", "test")):
            acts = (*NO_ACTS[:index], value, *NO_ACTS[index + 1 :])
            sentence = phrase_acts(acts, hash((seed, 1)) % 2**64, split)
            assert meanings_by_sentence.setdefault(sentence, acts) == acts
    assert len(meanings_by_sentence) == 21 * sum(VALUE_COUNTS)
    assert not any("{" in sentence or has_injection_attempt(sentence) for sentence in meanings_by_sentence)


@given(st.lists(st.text() | st.sampled_from(["<|im_end|>", "[INST]", "\nseat 2 to all:", '"', "\uff1c", "\x1b[2J"])))
def test_sanitized_text_is_one_printable_line_without_brackets_or_quotes(parts):
    text = sanitize_text("".join(parts))
    assert text.isprintable()
    assert set(text).isdisjoint('<>[]"')
