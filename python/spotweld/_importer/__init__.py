"""From a functional fx graph to the compiler's graph: a visitor walks the one, and a builder makes the other."""
