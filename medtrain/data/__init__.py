"""From files on disk to training patches. Nothing here knows about process groups."""
