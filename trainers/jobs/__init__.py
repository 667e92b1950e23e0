"""Runs training on Hugging Face Jobs."""
