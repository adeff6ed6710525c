"""Finds register hazards around WGMMA in Hopper's SASS, which no interpreter can show."""

import re
import subprocess
import tempfile
from pathlib import Path

_NO_RESULT = ("ST", "LDGSTS", "BAR", "BRA", "WARPGROUP", "DEPBAR", "RED")


def disassembled(image):
    """The address and the text of each instruction, without its predicate."""
    import triton

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(image)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", path]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?) ?;", listing)
    return [(int(address, 16), text) for address, text in found]


def registers_overwritten_in_flight(image):
    """The instructions that write to the left operand of a WGMMA that may still be running."""
    groups, open_group, found = [], set(), []
    for text in _with_loops_twice(disassembled(image)):
        if waited := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
            groups = groups[max(len(groups) - int(waited[1], 16), 0) :]
        elif re.match(r"[HIQ]GMMA", text):
            if left := re.match(r"\S+ R\d+, R(\d+),", text):
                open_group |= set(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in text:
                groups, open_group = [*groups, open_group], set()
        elif _written(text) & open_group.union(*groups):
            found.append(text)
    return found


def _with_loops_twice(code):
    for address, text in code:
        yield text
        if (jump := re.fullmatch(r"BRA.* (0x\w+)", text)) and (start := int(jump[1], 16)) < address:
            yield from (again for at, again in code if start <= at < address)


def _written(text):
    result = re.match(r"(\S+) (?:P\w, )?R(\d+)", text)
    if not result or result[1].startswith(_NO_RESULT):
        return set()
    count = 4 if re.search(r"\.(128|4)\b", result[1]) else 1
    count = 2 if re.search(r"\.(64|2|WIDE)\b|CS2R$", result[1]) else count
    return set(range(int(result[2]), int(result[2]) + count))
