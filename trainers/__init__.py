"""Trains LoRA adapters on SpeedRun logs with TRL and PEFT.

`train` runs the phases of a recipe, and `load_recipe` resolves one. Importing this package does not import PyTorch.
"""

from trainers.config.loader import RecipeError, load_recipe
from trainers.config.recipe import Recipe
from trainers.pipeline.phases import Training, train

__all__ = ["Recipe", "RecipeError", "Training", "load_recipe", "train"]
