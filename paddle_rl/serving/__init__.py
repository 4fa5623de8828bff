"""A model behind OpenAI's API or a terminal, on the engine, the templates and the parsers that training uses."""
