"""Presents results as terminal text, as Markdown and as a self-contained HTML report."""
