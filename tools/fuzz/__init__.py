"""A differential fuzzer: random programs must behave under Spotweld as they do in eager."""
