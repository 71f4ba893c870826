"""Chat templates, and the parsers of reasoning and tool calls in a reply."""
