"""ggml's types, which GGUF files hold. `types` describes each one, and the other files have what they share."""
