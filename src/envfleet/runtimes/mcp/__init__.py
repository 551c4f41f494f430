"""Environments that are a folder of MCP servers."""
