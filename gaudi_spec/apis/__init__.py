"""What a provider's request says, and its response: for the server, for batch lines and for lists in Python.

`reading` is the way in. Nothing here knows of HTTP beyond the status of an error.
"""
