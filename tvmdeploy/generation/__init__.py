"""Text and audio to token ids and back, on the host."""
