"""The data types that carry results, and bounding box arithmetic."""
