"""Which algorithm serves a message, and the files that say so. None of this needs MPI."""

import json

import pytest

from preheat.cache import Store
from preheat.cli.tune_collectives import parse_size
from preheat.distributed import mscclpp
from preheat.distributed.algorithms import NCCL, Algorithm, Choice, candidates
from preheat.distributed.choices import Hardware, StoredChoices, TunedChoice, choice_at
from preheat.distributed.mscclpp import FileEntry
from preheat.dtypes import DType
from preheat.errors import InvalidArgument
from preheat.plan import CollectiveKind

NODE = Hardware("sm_90", "NVIDIA H100 80GB HBM3", 8, "nvlink")
ONE_SHOT, TWO_SHOT = Choice(Algorithm.ONE_SHOT, 3, 256), Choice(Algorithm.TWO_SHOT, 16, 512)
ENTRIES = [
    TunedChoice(1024, ONE_SHOT, 2.5, 9.0),
    TunedChoice(8192, TWO_SHOT, 4.0, 9.5),
    TunedChoice(16384, NCCL),
]
SUM, HALF = CollectiveKind.ALL_REDUCE, DType.FLOAT16


def decoded(*profiles, **fields):
    return mscclpp.decode(json.dumps({"profiles": profiles, **fields}).encode(), "t.json")


def profile(algorithm="a", **conditions):
    entry = {"message_size": 1, "algorithm": algorithm}
    return {**conditions, "collectives": {"allreduce": [entry]}}


def test_a_size_takes_the_entry_below_it_until_twice_the_last():
    found = [choice_at(ENTRIES[:2], size) for size in (1, 8191, 8192, 16383, 16384)]
    assert found == [ONE_SHOT, ONE_SHOT, TWO_SHOT, TWO_SHOT, NCCL]
    assert choice_at([], 1024) == NCCL


def test_results_are_kept_apart_by_device_ranks_topology_type_and_collective():
    store = Store.open()
    for entry in reversed(ENTRIES):
        assert StoredChoices(store, NODE).add(SUM, HALF, entry)
    assert StoredChoices(store, NODE).entries(SUM, HALF) == ENTRIES
    assert not StoredChoices(store, NODE).entries(SUM, DType.BFLOAT16)
    assert not StoredChoices(store, NODE).entries(CollectiveKind.ALL_GATHER, HALF)
    for change in ({"device": "NVIDIA H200"}, {"ranks": 4}, {"topology": "pcie"}):
        assert not StoredChoices(store, NODE._replace(**change)).entries(SUM, HALF)


def test_candidates_have_no_idle_blocks_and_suit_the_size():
    small, large = (candidates(SUM, size, 8) for size in (6144, 16 << 20))
    assert [x.blocks for x in small if x[::2] == ONE_SHOT[::2]] == [1, 3]
    assert {x.algorithm for x in small} == {Algorithm.ONE_SHOT, Algorithm.TWO_SHOT}
    assert {x.algorithm for x in large} == {Algorithm.TWO_SHOT_PLAIN}
    assert len(large) == 18


def test_an_algorithm_is_not_taken_for_another_collective():
    assert Choice.nearest(CollectiveKind.ALL_GATHER, Algorithm.ONE_SHOT.value, 1, 256) is None
    assert Choice.nearest(CollectiveKind.ALL_GATHER, "nccl", 1, 256) == NCCL
    assert Choice.nearest(SUM, "default_allreduce_packet", 0, None) == TWO_SHOT


def test_files_are_written_in_the_layout_of_mscclpp_and_read_back():
    text = mscclpp.encode(
        NODE, {HALF: {SUM: ENTRIES[1:], CollectiveKind.ALL_GATHER: []}, DType.FLOAT32: {}}
    )
    packet = {"algorithm": "default_allreduce_packet", "nblocks": 16, "nthreads": 512}
    entries = [
        {"message_size": 8192, **packet, "time_us": 4.0},
        {"message_size": 16384, "algorithm": "nccl"},
    ]
    conditions = {"sku": "H100", "scale": 8, "dtype": "float16", "topology": "nvlink"}
    profiles = [{**conditions, "collectives": {"allreduce": entries}}]
    assert json.loads(text) == {"version": 1, "profiles": profiles}
    read = mscclpp.decode(text.encode("utf-8-sig"), "t.json")
    configs = [FileEntry(8192, *packet.values()), FileEntry(16384, "nccl", None, None)]
    assert mscclpp.configs_for(read, NODE, SUM, HALF) == configs
    assert not mscclpp.configs_for(read, NODE, SUM, DType.FLOAT32)


def test_the_most_specific_profile_that_has_the_collective_wins():
    gather = {"allgather": {"configs": [{"message_size": 1.0, "algorithm": "wrapped"}]}}
    profiles = decoded(
        profile("exact", sku="Nvidia h100 PCIe", scale=8),
        profile("family", sku="H100"),
        profile("any"),
        {"collectives": gather},
    )

    def chosen(kind=SUM, **changes):
        return mscclpp.configs_for(profiles, NODE._replace(**changes), kind, HALF)[0].algorithm

    assert [chosen(), chosen(ranks=2), chosen(device="NVIDIA L4")] == ["exact", "family", "any"]
    assert chosen(CollectiveKind.ALL_GATHER) == "wrapped"
    assert mscclpp.sku_of("NVIDIA GeForce RTX 4090 (x)") == "NVIDIA_GEFORCE_RTX_4090_X"


def _with_entries(*entries):
    return {"collectives": {"allreduce": entries}}


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (3, r"t.json is invalid at profiles\[0\]: Expected `object`"),
        ({"sku": "H100"}, r"profiles\[0\]: .*missing.*`collectives`"),
        (profile(scale=0), "scale: Expected `int` >= 1"),
        (profile(dtype="half"), "dtype: .*bfloat16"),
        ({"collectives": {"allreduce": 1}}, "collectives.allreduce: Expected `array`, got `int`"),
        (_with_entries({"algorithm": "a"}), r"allreduce\[0\]: .*missing.*`message_size`"),
        (_with_entries({"message_size": "1K"}), "message_size: Expected `int`, got `str`"),
        (
            _with_entries(*({"message_size": 8, "algorithm": x} for x in "ab")),
            r"allreduce\[1\]: it is a second choice for 8 bytes",
        ),
    ],
)
def test_a_faulty_file_is_refused_with_the_place(faulty, cause):
    with pytest.raises(InvalidArgument, match=cause):
        decoded(faulty)


def test_other_files_and_later_versions_are_refused():
    with pytest.raises(InvalidArgument, match='has no "profiles"'):
        mscclpp.decode(b'{"format": "preheat-tuning"}', "t.json")
    with pytest.raises(InvalidArgument, match="has version 2"):
        decoded(version=2)


def test_sizes_on_the_command_line():
    assert list(map(parse_size, ["6144", "6k", "6 KiB", "2MB"])) == [6144] * 3 + [2 << 20]
    for text in ("0", "-1", "1.5M", "K"):
        with pytest.raises(InvalidArgument, match="Cannot read --size"):
            parse_size(text)
