"""Every path that is written or removed: guarded, staged, and cleared away after a run."""
