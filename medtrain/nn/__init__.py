"""Networks, losses, optimisers and schedules. Nothing here knows of a run or an engine."""
