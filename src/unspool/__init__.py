"""The output stage of LLM serving: token ids in; text, reasoning, tool calls and OpenAI responses out."""
