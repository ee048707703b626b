"""The one loop, with its sampling, pacing and stopping. It knows no device and no model family."""
