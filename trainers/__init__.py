"""Everything that imports torch: a plain model, and techniques applied to it in one visible order."""
