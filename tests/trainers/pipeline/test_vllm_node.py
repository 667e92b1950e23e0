import secrets

from tests.support.nodes import create_nodes, start_torchrun
from tests.support.real_vllm import NEEDS_VLLM, assert_server_used_the_trained_weights, save_vllm_model
from tests.support.training_runs import build_set_arguments, read_metric_values

pytestmark = NEEDS_VLLM


def test_server_on_another_node_plays_for_the_actors_and_samples_for_both_trainers(process_runner, tmp_path):
    nodes = create_nodes(process_runner)
    server_address = nodes[1].address
    run_path = tmp_path / "run"
    model_path = save_vllm_model(tmp_path / "tiny")
    arguments = build_set_arguments(
        f"model={model_path}",
        f"vllm_server=http://{server_address}:8000",
        "data.examples=0",
        "max_tokens=4",
        "grpo.reward=lookahead",
        "grpo.stages=[{pool='easy', steps=4}]",
        "grpo.sampled_fraction=0.5",
        "grpo.round_steps=1",
        "grpo.learning_rate=1e-2",
        "validation.states=0",
        "eval.episodes=0",
    )
    env = {"VLLM_API_KEY": secrets.token_hex()}
    server_arguments = ["-m", "speedrun", "serve-model", "cpu", "--host", server_address, *arguments]
    server = nodes[1].start_python(*server_arguments, env=env | {"GLOO_SOCKET_IFNAME": "lo"})
    main_launcher, other_launcher = start_torchrun(nodes, "train", "cpu", "--out", run_path, *arguments, env=env)
    main_launcher.wait_for_exit(timeout_seconds=1500)
    assert server.poll() is None, server.wait_for_exit().stderr_text
    # The random model writes no valid action, which the command reports after training.
    assert (run_path / "adapter").exists(), main_launcher.stderr_text
    assert "starting vLLM" not in main_launcher.stderr_text + other_launcher.wait_for_exit().stderr_text
    server.terminate()
    server.wait_for_exit()

    assert read_metric_values(run_path, "grpo", "step") == [1, 2, 3, 4]
    assert_server_used_the_trained_weights(run_path)
