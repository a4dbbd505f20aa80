"""The least memory that a plan's intermediates could fit in, worked out from the plan's text."""

import collections
import itertools
import re

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_ARENA_BUFFER = re.compile(r"^ +(b\d+): arena (?:bool|[a-z]+(\d+))\[(\d+)\]", re.MULTILINE)


def live_peak(plan: str) -> int:
    """The most bytes alive at any step of a call. A buffer lives from the first step that names it to the last."""
    header, steps = re.split(r"^steps\b.*$", _QUOTED.sub("", plan), flags=re.MULTILINE)
    sizes = {name: int(bits or 8) // 8 * int(count) for name, bits, count in _ARENA_BUFFER.findall(header)}
    if len(sizes) != header.count(": arena "):
        raise ValueError("the plan has an arena buffer whose size cannot be read")
    uses = collections.defaultdict(list)
    for time, step in enumerate(steps.splitlines()):
        for name in sizes.keys() & re.findall(r"\bb\d+\b", step):
            uses[name].append(time)
    changes = collections.Counter[int]()
    for name, times in uses.items():
        changes[times[0]] += sizes[name]
        changes[times[-1] + 1] -= sizes[name]
    return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)
