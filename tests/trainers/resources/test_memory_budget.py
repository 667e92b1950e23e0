import pytest
from transformers import Qwen3Config

from actors.backends.device_memory import GIB, MEMORY_LIMIT_VARIABLE, DeviceMemory, read_memory_limit
from actors.backends.model_size import ModelSize
from actors.backends.vllm_api.memory import build_agent_memory_options, estimate_engine_bytes
from speedrun import SpeedRunError
from trainers import load_recipe
from trainers.resources.memory_budget import MemoryModel, compute_grpo_trainer_limit, validate_memory

QWEN3_8B_CONFIG = Qwen3Config(intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8)
QWEN3_2B_CONFIG = Qwen3Config(
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
QWEN3_8B_WEIGHT_BYTES = 2 * 8.19e9
H100 = DeviceMemory(78 * GIB, 79 * GIB)
L4 = DeviceMemory(21.5 * GIB, 22 * GIB)
ALL_ACTION, SAMPLED = "grpo.sampled_fraction=0", "grpo.sampled_fraction=1"


def build_memory_model(recipe_name, *overrides):
    recipe = load_recipe(recipe_name, ["engine=vllm", ALL_ACTION, *overrides])
    size = ModelSize.from_config(QWEN3_2B_CONFIG if recipe_name == "gpu24" else QWEN3_8B_CONFIG)
    return MemoryModel(recipe, size, recipe.lora.rank, has_head=recipe.head.enabled)


@pytest.mark.parametrize("override", [ALL_ACTION, SAMPLED, "head.enabled=true"])
@pytest.mark.parametrize(("recipe_name", "memory"), [("h200", H100), ("gpu24", L4)])
def test_packaged_recipe_fits_its_gpu_with_the_selected_cache(recipe_name, memory, override):
    model = build_memory_model(recipe_name, override)
    estimate = model.estimate_components()
    server_bytes = model.estimate_server_bytes(memory.free_bytes)
    assert server_bytes > estimate.server
    assert estimate._replace(server=server_bytes).compute_peak_bytes() < memory.free_bytes


def test_actors_hold_weights_only_for_an_opponent_head():
    estimate = build_memory_model("h200", SAMPLED).estimate_components()
    assert estimate.actors == 0
    assert QWEN3_8B_WEIGHT_BYTES < estimate.server < 1.5 * QWEN3_8B_WEIGHT_BYTES
    assert build_memory_model("h200", "head.enabled=true").estimate_components().actors > QWEN3_8B_WEIGHT_BYTES


@pytest.mark.parametrize("override", ["vllm_server=http://127.0.0.1:8000", "actors.agent=heuristic"])
def test_run_that_starts_no_server_reserves_no_memory_for_one(override):
    assert build_memory_model("h200", override).estimate_components().server == 0


def test_cache_grows_with_the_free_memory_and_on_a_gpu_of_its_own():
    model = build_memory_model("h200")
    sizes = [
        model.select_cache_bytes(gib * GIB, shares_device=shares_device)
        for gib, shares_device in [(60, True), (78, True), (78, False)]
    ]
    assert sizes[0] < sizes[1] < sizes[2] < 78 * GIB - QWEN3_8B_WEIGHT_BYTES


def test_error_names_the_phase_and_the_components_that_do_not_fit():
    estimate = build_memory_model("h200").estimate_components()
    memory = DeviceMemory(47 * GIB, 48 * GIB)
    with pytest.raises(SpeedRunError, match=r"GRPO needs about .* \(trainer .*, vLLM .*\), but 47\.0 of .*grpo\.accum"):
        validate_memory(estimate, memory)
    validate_memory(estimate, memory, with_server=False)
    with pytest.raises(SpeedRunError, match=r"SFT needs about .*sft\.accumulation"):
        validate_memory(estimate, L4, with_server=False)


def test_obsolete_memory_fractions_load_and_have_no_effect():
    model = build_memory_model("h200", "memory.trainer=0.9", "memory.sampler=0.9", "memory.actors=0.9")
    assert model.estimate_components() == build_memory_model("h200").estimate_components()


def test_memory_limit_is_a_positive_number_of_gibibytes(monkeypatch):
    monkeypatch.setenv(MEMORY_LIMIT_VARIABLE, "24")
    assert read_memory_limit() == 24 * GIB
    for value in ("24GB", "0", "nan"):
        monkeypatch.setenv(MEMORY_LIMIT_VARIABLE, value)
        with pytest.raises(SpeedRunError, match=f"{MEMORY_LIMIT_VARIABLE} is '{value}'"):
            read_memory_limit()


def test_agent_engines_leave_room_for_further_models(tmp_path):
    QWEN3_8B_CONFIG.save_pretrained(tmp_path)
    engine_bytes = estimate_engine_bytes(ModelSize.from_config(QWEN3_8B_CONFIG), 32, on_gpu=True)
    free_bytes = H100.free_bytes
    for _ in range(2):
        options = build_agent_memory_options(str(tmp_path), 32, {}, H100._replace(free_bytes=free_bytes))
        free_bytes -= engine_bytes + options["kv_cache_memory_bytes"]
    assert free_bytes > QWEN3_8B_WEIGHT_BYTES


def test_agent_engine_defers_to_the_user_or_to_vllm_if_it_cannot_be_sized(tmp_path):
    QWEN3_8B_CONFIG.save_pretrained(tmp_path)
    assert build_agent_memory_options(str(tmp_path), None, {"gpu_memory_utilization": 0.5}, H100) == {}
    half_free = DeviceMemory(40 * GIB, 80 * GIB)
    expected = {"gpu_memory_utilization": 0.46}
    assert build_agent_memory_options(str(tmp_path), None, {"quantization": "fp8"}, half_free) == expected
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')
    assert build_agent_memory_options(str(tmp_path), None, {}, half_free) == expected


@pytest.mark.parametrize(("recipe_name", "limit_bytes"), [("h200", H100.free_bytes), ("gpu24", L4.free_bytes)])
@pytest.mark.parametrize("overrides", [(), (SAMPLED,), ("head.enabled=true",)])
def test_grpo_limit_holds_the_trainer_and_leaves_room_for_the_other_components(recipe_name, limit_bytes, overrides):
    model = build_memory_model(recipe_name, *overrides)
    estimate = model.estimate_components()
    process_bytes = compute_grpo_trainer_limit(model, limit_bytes)
    assert process_bytes >= estimate.grpo_trainer
    assert process_bytes + model.estimate_server_bytes(limit_bytes) + estimate.actors == pytest.approx(limit_bytes)
