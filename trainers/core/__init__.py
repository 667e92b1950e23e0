"""Holds the training code that SFT and GRPO share."""
