"""Plans that come from measurement."""
