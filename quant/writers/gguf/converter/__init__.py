"""Has llama.cpp's converter make the base, in a process of its own."""
