"""OpenAI's and Anthropic's APIs over the loop."""
