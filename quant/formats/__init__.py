"""Number formats for weights. `catalogue` lists them without importing torch; each other file holds one."""
