from trainers.grpo.dynamic_sampling import compute_reward_dispersion, select_top_groups


def test_groups_with_the_largest_reward_dispersion_are_selected():
    # The rewards of the third group differ only by a rounding error.
    dispersions = compute_reward_dispersion([5, 5, 0, 1, 0.3, 0.1 + 0.2, -4, 4, 2, 4], group_size=2)
    assert dispersions.tolist() == [0, 0.5, 0, 4, 1]
    assert select_top_groups(dispersions, group_count=2, group_size=2) == [6, 7, 8, 9]
    assert select_top_groups(dispersions, group_count=4, group_size=2) == [0, 1, 2, 3, 6, 7, 8, 9]
