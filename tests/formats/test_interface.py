from tests.formats import interface


def test_nothing_that_was_promised_is_gone():
    promised, found = set(interface.pinned()), set(interface.current())
    found |= {promise.removesuffix("?") for promise in found}  # a parameter may gain a default
    assert {promise.split()[0] for promise in promised} == {"python", "command", "route"}
    assert sorted(promised - found) == []
