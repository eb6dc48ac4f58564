"""Builds the grammars that hold a reply to its tools and schemas, in llguidance's dialect of Lark."""
