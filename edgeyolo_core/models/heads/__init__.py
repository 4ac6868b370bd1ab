"""Detection heads, which predict and decode bounding boxes and scores."""
