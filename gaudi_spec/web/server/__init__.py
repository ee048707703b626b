"""An OpenAI-compatible API over the loop."""
