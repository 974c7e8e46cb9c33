"""Every path that is written or removed."""
