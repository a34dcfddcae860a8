"""`backend: "fil"`: tree models, on Treelite."""
