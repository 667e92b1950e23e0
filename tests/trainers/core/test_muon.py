import copy

import torch

from trainers.core.muon import BatchedMuon

SHAPES = [(4, 24), (24, 4), (4, 24), (16, 4), (4, 4)]


def run_step(optimizer, gradients):
    """Return the change of each parameter in one step."""
    parameters = optimizer.param_groups[0]["params"]
    previous_values = [parameter.detach().clone() for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    return [parameter.detach() - previous for parameter, previous in zip(parameters, previous_values, strict=True)]


def test_steps_continue_those_of_pytorch_from_its_state():
    torch.manual_seed(0)
    parameters = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    reference = torch.optim.Muon(parameters, 0.1, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    run_step(reference, [torch.randn(shape) for shape in SHAPES[:-1]] + [None])
    optimizer = BatchedMuon(copy.deepcopy(parameters), 0.1)
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    for _ in range(3):
        gradients = [torch.randn(shape) * 10**index for index, shape in enumerate(SHAPES)]
        for change, expected in zip(run_step(optimizer, gradients), run_step(reference, gradients), strict=True):
            assert (change - expected).norm() < 0.06 * expected.norm()  # PyTorch iterates in bfloat16.


def test_zero_or_missing_gradient_changes_nothing():
    optimizer = BatchedMuon([torch.ones(4, 8, requires_grad=True) for _ in range(2)], 0.1)
    assert not torch.stack(run_step(optimizer, [torch.zeros(4, 8), None])).any()
