"""Defines the settings of a small training run, and reads the files that a run writes."""

import torch
from safetensors.torch import load_file

from trainers.reporting.metrics import read_metrics
from trainers.run_directory import RunDirectory

SMALL_RUN_OVERRIDES = [
    "scenario.steps=3",
    "data.examples=8",
    "data.pools=easy,hard",
    "sft.batch=4",
    "sft.checkpoint_every=1",
    "grpo.stages=[{pool='easy', steps=2}, {pool='hard', steps=4}]",
    "grpo.scripted_fraction=0",
    "grpo.prompts=2",
    "grpo.generations=4",
    "grpo.candidates=2",
    "grpo.round_steps=2",
    "grpo.checkpoint_every=2",
    "grpo.reward=lookahead",
    "value.steps=10",
    "actors.opening_steps=1",
    "validation.states=4",
    "eval.episodes=2",
    "eval.pools=hard",
]


def build_set_arguments(*overrides):
    """Return the `--set` arguments of a small run, followed by those of `overrides`."""
    return [argument for override in (*SMALL_RUN_OVERRIDES, *overrides) for argument in ("--set", override)]


def read_phase_metrics(run_path, phase):
    return read_metrics(RunDirectory(run_path), phase)


def read_metric_values(run_path, phase, key):
    """Return the metric `key` of every step. A step without it raises KeyError."""
    return [step[key] for step in read_phase_metrics(run_path, phase)]


def is_same_adapter(first_directory, second_directory):
    """Return whether two adapters of the same shape have exactly equal weights."""
    first_weights = load_file(first_directory / "adapter_model.safetensors")
    second_weights = load_file(second_directory / "adapter_model.safetensors")
    assert first_weights.keys() == second_weights.keys()
    return all(torch.equal(first_weights[name], second_weights[name]) for name in first_weights)
