import pytest

from trainers.league.matchmaking import compute_sampling_weights


def test_member_with_a_lower_score_is_sampled_more_often():
    scores = {"hard": -3, "medium": 2, "easy": 9}
    probabilities = compute_sampling_weights([*scores, "new"], scores)
    assert probabilities["new"] == probabilities["hard"]
    assert probabilities["hard"] > probabilities["medium"] > probabilities["easy"] > 0.25 / 4
    assert sum(probabilities.values()) == pytest.approx(1)
