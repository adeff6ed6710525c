"""The fuzzer's seeds and mutations, without atheris to guide them."""

from random import Random

import pytest

from fuzz.mutations import MUTATIONS, mutate_json
from fuzz.readers import READERS, feed
from fuzz.seeds import SEEDS


@pytest.mark.parametrize("name", READERS)
def test_reader_accepts_a_seed_and_survives_changes_to_it(name, tmp_path_factory):
    seed, folder = next(SEEDS[name](tmp_path_factory.mktemp("seed"))), tmp_path_factory.mktemp(name)
    READERS[name](seed, folder)
    mutate = MUTATIONS.get(name, mutate_json)
    changed = {mutate(seed, Random(number)) for number in range(60)} - {None, seed}
    assert len(changed) > 20
    for data in changed:
        feed(READERS[name], data, folder)
