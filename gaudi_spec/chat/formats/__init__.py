"""The ways in which model families write reasoning and tool calls. `detect.py` says which one a template means."""
