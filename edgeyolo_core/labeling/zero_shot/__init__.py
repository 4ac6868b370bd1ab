"""Labels from text prompts, through a zero-shot detector of transformers. Not for the robot."""
