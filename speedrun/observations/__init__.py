"""What a seat observes, as Python values and as prompts."""
