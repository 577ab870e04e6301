"""Generating text and transcribing speech, against llama.cpp, whisper.cpp and others."""
