"""Several cards together."""
