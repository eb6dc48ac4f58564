"""Between protocols and tokens: one request form, templates, tools, and one stream of updates."""
