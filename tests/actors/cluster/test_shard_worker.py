import msgspec

from actors import simulate
from actors.backends.transformers_agent import HuggingFaceAgent
from actors.cluster import shard_worker
from actors.cluster.file_bundle import FileBundle
from actors.cluster.shard_worker import Shard, ShardResult, play_shard
from tests.support.logs import read_events
from tests.support.models import save_tiny_model


def test_worker_keeps_its_models_within_a_job_and_unloads_them_before_the_next(tmp_path, log_path, monkeypatch):
    unloaded_names = []
    unload = HuggingFaceAgent.unload

    def record_unload(agent):
        unloaded_names.append(agent.agent_name)
        unload(agent)

    monkeypatch.setattr(HuggingFaceAgent, "unload", record_unload)
    monkeypatch.setattr(shard_worker, "_caches_by_bundle_id", {})
    simulate("heuristic", episodes=1, seed=1, scenario={"steps": 1}, log=log_path)
    agent_name = f"hf:{save_tiny_model(tmp_path / 'model')}"
    shard = Shard(read_events(log_path)[0], [agent_name, "hermit", "hermit"], 0, 1, 0, None, None, 1, {"max_tokens": 2})

    def play_job(bundle):
        result = play_shard(bundle.id, msgspec.msgpack.encode(bundle), msgspec.msgpack.encode(shard))
        assert msgspec.msgpack.decode(result, type=ShardResult).error is None

    first_bundle = FileBundle()
    play_job(first_bundle)
    play_job(first_bundle)
    assert unloaded_names == []
    play_job(FileBundle())
    assert unloaded_names == [agent_name]
