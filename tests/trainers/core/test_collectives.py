import pytest
from torch import distributed

from trainers.core.collectives import broadcast_value, gather_items, replace_object_collectives


class PicklableObject:
    pass


@pytest.fixture
def process_group(monkeypatch):
    """A default process group of one process, whose object collectives are replaced during the test."""
    for name in ("all_gather_object", "broadcast_object_list"):
        monkeypatch.setattr(distributed, name, getattr(distributed, name))
    replace_object_collectives()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_collectives_send_plain_data_and_reject_objects_that_need_pickle(process_group):
    assert gather_items([{"reward": 0.5}, None]) == [{"reward": 0.5}, None]
    assert broadcast_value((1, b"body"), tuple[int, bytes]) == (1, b"body")
    gathered = [None]
    distributed.all_gather_object(gathered, ["text"])
    assert gathered == [["text"]]
    with pytest.raises(TypeError, match="cannot send a PicklableObject"):
        distributed.all_gather_object(gathered, PicklableObject())
    with pytest.raises(TypeError, match="cannot send a PicklableObject"):
        distributed.broadcast_object_list([PicklableObject()], src=0)
