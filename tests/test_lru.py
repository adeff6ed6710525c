"""The bounded cache."""

from preheat.lru import LruCache


def test_the_least_recently_used_entry_is_released():
    released = []
    cache = LruCache(2, released.append)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.get("a") == 1
    cache.put("c", 3)
    assert (released, cache.get("b"), cache.values()) == ([2], None, [1, 3])
    cache.put("c", 4)
    cache.trim()
    assert (released, len(cache)) == ([2, 3, 1, 4], 0)
