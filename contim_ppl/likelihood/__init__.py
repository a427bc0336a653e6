"""The likelihood: one pass over the events for rates and counts, and exact exposures."""
