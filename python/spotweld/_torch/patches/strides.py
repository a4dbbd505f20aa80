"""The importer's names for the rules for strides."""

from spotweld._torch.strides.rules import generalize as generalize
from spotweld._torch.strides.rules import rule_for as rule_for
