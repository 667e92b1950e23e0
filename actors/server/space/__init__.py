"""The template of a Hugging Face Space that serves SpeedRun."""
