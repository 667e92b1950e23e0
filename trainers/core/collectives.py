"""Exchanges values between the training processes as MessagePack.

The object collectives of PyTorch and Accelerate unpickle what they receive, which lets a sender execute code. Every
training process must call each function of this module in the same order.
"""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from accelerate import PartialState
from torch import distributed


def broadcast_value[Value](value: Value, value_type: type[Value]) -> Value:
    """Return the main process's `value`, decoded as `value_type`. The other processes' `value` is ignored."""
    if not distributed.is_initialized():
        return value
    return msgspec.msgpack.decode(_broadcast_encoded(value, source_rank=0), type=value_type)


def gather_items[Item](items: list[Item]) -> list[Item]:
    """Return the `items` of all processes, concatenated in order of rank. A tuple in an item becomes a list."""
    if not distributed.is_initialized():
        return items
    return [item for rank_items in _gather_values(items) for item in rank_items]


def replace_object_collectives() -> None:
    """Make the object collectives that TRL and Accelerate call on the default process group use MessagePack.

    Calls that name a process group are unchanged. Data-parallel training makes none.
    """
    distributed.all_gather_object = _replace_for_default_group(distributed.all_gather_object, _all_gather_object)
    distributed.broadcast_object_list = _replace_for_default_group(
        distributed.broadcast_object_list, _broadcast_object_list
    )


def _replace_for_default_group(original: Callable[..., None], replacement: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def run_collective(*arguments: Any, **keywords: Any) -> None:
        has_group = len(arguments) > 2 or "group" in keywords
        (original if has_group else replacement)(*arguments, **keywords)

    return run_collective


def _all_gather_object(object_list: list[Any], obj: object) -> None:
    object_list[:] = _gather_values(obj)


def _broadcast_object_list(object_list: list[Any], src: int = 0) -> None:
    object_list[:] = msgspec.msgpack.decode(_broadcast_encoded(object_list, src))


def _gather_values(value: object) -> list[Any]:
    """Return the `value` of each process, in order of rank."""
    payload = _encode_to_tensor(value)
    process_count = distributed.get_world_size()
    size = torch.tensor([len(payload)], device=payload.device)
    sizes = [torch.empty_like(size) for _ in range(process_count)]
    distributed.all_gather(sizes, size)
    byte_counts = torch.cat(sizes).tolist()
    padded_payload = torch.nn.functional.pad(payload, (0, max(byte_counts) - len(payload)))
    payloads = [torch.empty_like(padded_payload) for _ in range(process_count)]
    distributed.all_gather(payloads, padded_payload)
    return [
        msgspec.msgpack.decode(_convert_to_bytes(tensor[:byte_count]))
        for tensor, byte_count in zip(payloads, byte_counts, strict=True)
    ]


def _broadcast_encoded(value: object, source_rank: int) -> bytes:
    """Return the encoded `value` of the process `source_rank`."""
    is_source = distributed.get_rank() == source_rank
    payload = _encode_to_tensor(value if is_source else None)
    size = torch.tensor([len(payload)], device=payload.device)
    distributed.broadcast(size, source_rank)
    if not is_source:
        payload = payload.new_empty(int(size.item()))
    distributed.broadcast(payload, source_rank)
    return _convert_to_bytes(payload)


def _encode_to_tensor(value: object) -> torch.Tensor:
    encoded = bytearray(msgspec.msgpack.encode(value, enc_hook=_reject_value))
    return torch.frombuffer(encoded, dtype=torch.uint8).to(PartialState().device)


def _reject_value(value: object) -> object:
    raise TypeError(f"cannot send a {type(value).__name__} to another training process, because it is not plain data")


def _convert_to_bytes(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.cpu().numpy().tobytes())
