"""Defines the commands that play episodes. No other module of `actors` imports Cyclopts."""
