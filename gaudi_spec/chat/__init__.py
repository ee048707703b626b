"""Chats: from messages and tools to token ids, and from an answer's tokens to reasoning, text and tool calls."""
