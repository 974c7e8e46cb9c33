"""One file per command, each with a function `command`. They import torch only when they run."""
