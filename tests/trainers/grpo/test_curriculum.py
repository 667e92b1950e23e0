from trainers import load_recipe
from trainers.grpo.curriculum import iter_rounds


def test_later_stages_revisit_earlier_pools_in_rotation():
    stages = [{"pool": "easy", "steps": 1}, {"pool": "mixed", "steps": 2}, {"pool": "hard", "steps": 5}]
    recipe = load_recipe("cpu", {"grpo": {"stages": stages, "prompts": 4, "round_steps": 2, "revisit": 0.25}})
    rounds = list(iter_rounds(recipe.grpo))
    assert [step for round_ in rounds for step in round_.steps] == list(range(8))
    assert [round_.prompt_counts for round_ in rounds] == [
        {"easy": 4},
        {"mixed": 6, "easy": 2},
        {"hard": 6, "mixed": 2},
        {"hard": 6, "easy": 2},
        {"hard": 3, "mixed": 1},
    ]
