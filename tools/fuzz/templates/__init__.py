"""Each template adds a step of one kind to a draft, after any steps that prepare its operands."""
