"""The OpenAI-compatible server and the demo page. Each needs its extra."""
